"""`check` and `inspect`."""
