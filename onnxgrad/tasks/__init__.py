"""Kinds of training, each built on the trainer: how its data is read, its loss and its defaults."""
