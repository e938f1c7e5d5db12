"""What an answer may consist of. The parser and the grammar both follow this, so that they agree."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hwspec.text.reasoning import Reasoning
from hwspec.text.schemas import Schema
from hwspec.text.tools.formats import HERMES, CallFormat
from hwspec.text.tools.toolset import Toolset

_KEYS_OF_CALLS = ("type", "name", "arguments", "parameters", "id")


@dataclass(frozen=True)
class AnswerForm:
    """Perhaps reasoning, then content or calls or both."""

    reasoning: Reasoning | None = None
    toolset: Toolset | None = None  # None if no tool may be called
    format: CallFormat = HERMES
    is_structured: bool = False  # If so, the content is held to a grammar, and an answer is either content or calls.
    may_look_like_call: bool = False  # whether structured content could be taken for a call without its opening tag

    def structured(self, schema: Schema | None) -> AnswerForm:
        """With content that has this schema, or else some other grammar."""
        required = schema.get("required") if schema else None
        has_own_key = isinstance(required, list) and any(key not in _KEYS_OF_CALLS for key in required)
        return replace(self, is_structured=True, may_look_like_call=not has_own_key)

    @property
    def allows_bare_calls(self) -> bool:
        must_call = self.toolset is not None and self.toolset.must_call
        return self.format.may_be_bare and (must_call or not self.may_look_like_call)

    @property
    def enforces_calls(self) -> bool:
        if self.toolset is None:
            return False
        return (
            self.toolset.must_call or self.is_structured or any(tool.strict for tool in self.toolset.callable.values())
        )

    @property
    def needs_grammar(self) -> bool:
        return self.is_structured or self.enforces_calls

    @property
    def tags(self) -> tuple[str, ...]:
        """Those that the parser looks for."""
        of_reasoning = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        return of_reasoning + (self.format.tags if self.toolset else ())
