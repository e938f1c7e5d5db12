"""Running a decoder that has no family: transformers' own model code, on hwspec's attention and KV cache."""
