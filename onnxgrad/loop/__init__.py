"""The trainer, `fit`, its progress and its checkpoints."""
