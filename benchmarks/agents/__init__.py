"""Predictions, structured output and suffix matches, on work like an agent's."""
