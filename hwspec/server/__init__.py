"""The OpenAI-compatible HTTP server. `hwspec serve` starts it, and `docs/server.md` describes it."""
