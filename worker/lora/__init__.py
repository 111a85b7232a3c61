"""LoRA adapters, applied to a model from outside."""
