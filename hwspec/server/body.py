"""What all bodies share: a null is an absent field, and an unknown field is refused unless it asks for nothing."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from hwspec.server.errors import ApiError

MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids

# On a route that has no field of the name, these are accepted and ignored, since they cannot change the answer.
_IGNORED = frozenset(
    """metadata parallel_tool_calls prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier spaces_between_special_tokens store user""".split()  # noqa: SIM905
)
# Fields that would change the answer. Each is refused unless it has one of these values, which have no effect.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),  # in a chat
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
_ADVICE = {
    "functions": "use 'tools'",
    "function_call": "use 'tool_choice'",
    **{f"guided_{kind}": f"use 'structured_outputs' with {kind!r}" for kind in ("json", "regex", "choice", "grammar")},
}


class JsonObject(BaseModel):
    """A field's `description` completes the sentence "It must be ...", in the schema and in errors."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and cls._keeps(name, value)}

    @classmethod
    def _keeps(cls, name: str, value: object) -> bool:
        return True


class Body(JsonObject):
    """What every route with a body takes."""

    model_config = ConfigDict(extra="forbid")

    ignored: ClassVar[frozenset[str]] = _IGNORED
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = _UNSUPPORTED
    advice: ClassVar[Mapping[str, str]] = _ADVICE

    model: str | None = None

    @classmethod
    def _keeps(cls, name: str, value: object) -> bool:
        if name in cls.model_fields:
            if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:  # or pydantic may build an error for each
                raise ApiError(400, f"{name} may have at most {MAX_LISTED_TOKENS} entries", name)
            return True
        if name in cls.ignored or value in cls.unsupported.get(name, ()):
            return False
        name = name[:100]
        nearest = [] if name in cls.unsupported else difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
        hint = cls.advice.get(name) or (f"did you mean {nearest[0]!r}?" if nearest else "remove it")
        raise ApiError(400, f"the field {name!r} is not supported; {hint}", name, "unsupported_parameter")
