"""A language model's folder as one graph, and the way back to its files."""
