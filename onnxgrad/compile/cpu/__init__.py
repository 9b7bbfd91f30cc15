"""The CPU target, and faster forms of nodes for it."""
