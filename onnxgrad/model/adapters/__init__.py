"""LoRA and heads."""
