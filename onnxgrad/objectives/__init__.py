"""Losses, as functions over the builder."""
