"""Checkpoints with a `quantization_config`. Each `quant_method` has a file, which reads its fields and its tensors."""
