"""OpenAI's Responses API and Anthropic's Messages API. Each turns its body into a `ChatRequest`, and writes down the
deltas of that request in its own way."""
