"""The optional library of operators in C, and the passes that put them into a graph."""
