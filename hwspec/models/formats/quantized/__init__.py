"""Checkpoints with a `quantization_config`."""
