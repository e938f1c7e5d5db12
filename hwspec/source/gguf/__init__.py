"""Finding and parsing GGUF files."""
