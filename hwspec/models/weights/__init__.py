"""Reading a checkpoint's tensors by their role in the model, and splitting them over ranks."""
