"""A model, opened once: its weights, what its outputs hold, its folder and its adapters."""
