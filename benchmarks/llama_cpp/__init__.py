"""hwspec against llama.cpp on the CPU: `python -m benchmarks.llama_cpp --help`."""
