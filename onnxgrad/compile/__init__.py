"""From a finished graph to a model for one target: a device, or a file."""
