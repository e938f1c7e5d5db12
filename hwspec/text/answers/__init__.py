"""Splitting a chat's answer into reasoning, content and tool calls, as it is written.

There is one parser for streamed and whole answers, and what it finds does not depend on how the text is cut. It is
written as if the whole text were there: its functions are generators, which yield whenever they need more.

transformers' response parser is not used. It gives a call only once it is closed, raises on one that is cut short, and
strips whitespace from a whole answer that it has left in the stream.
"""
