"""Optimizers, step graphs, the trainer and what it writes."""
