"""LoRA adapters, which are merged into their base model as it loads."""
