"""Model files, typed values and the builder. Knows no derivative."""
