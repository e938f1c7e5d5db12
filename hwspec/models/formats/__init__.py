"""Checkpoints that are not plain tensors in transformers' files. Each is made to look like one that is."""
