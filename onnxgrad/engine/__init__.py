"""The step graph, the trainer's state, and the ways to run one on the other."""
