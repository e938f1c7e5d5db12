"""Structured output: holding an answer to a grammar, by masking the logits of every token that would break it.

`params.py` is what a user asks for. `answers.py` and `calls.py` write it down as a grammar with `lark.py`, and
`compiler.py` compiles that. On rank 0, `loaded.py` keeps the compiled grammars, and a `Cursor` follows each sequence.

llguidance is imported only once a request has a grammar.
"""
