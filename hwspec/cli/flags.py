"""Flags made from the fields of the option dataclasses, so that every command takes every option."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from hwspec.cli import logs
from hwspec.cli.arguments import parse_json_object
from hwspec.cli.flag_help import HELP
from hwspec.config import EngineConfig, SpeculationConfig, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.executor.config import ExecutorConfig
from hwspec.images.options import ImageConfig
from hwspec.sampling.params import SamplingParams

Command = Callable[..., None]
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A Hub name, a folder or a GGUF file.", show_default=False)
]


@dataclass(frozen=True)
class _Assembly:
    """The options of `LLM` that belong to no dataclass."""

    device: str = "auto"


@dataclass(frozen=True)
class _Speculation:
    """`speculative_config`, and shorthands for some of its keys."""

    speculative_config: Mapping[str, Any] | None = None
    speculative_model: str | None = None
    speculative_method: str | None = None
    speculative_proposer: Sequence[str] | None = None


# Each: the heading in --help, the dataclass, and the fields of it that become flags (None for all).
_SOURCES: tuple[tuple[str, type, Collection[str] | None], ...] = (
    ("Speculation", _Speculation, None),
    ("Speculation", SpeculationConfig, ["num_speculative_tokens"]),
    ("Sampling", SamplingParams, None),
    ("Model and engine", _Assembly, None),
    ("Model and engine", WorkerConfig, None),
    ("Model and engine", EngineConfig, None),
    ("Images", ImageConfig, None),
    ("Tensor parallelism", ExecutorConfig, None),
)
SHORTHANDS = {
    "speculative_model": "model",
    "speculative_method": "method",
    "speculative_proposer": "proposer",
    "num_speculative_tokens": "num_speculative_tokens",
}
_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "quantization": "-q", "speculative_config": "-sc"}  # vLLM's
_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")
# These take effect while the arguments are parsed, so a command does not get them.
_PARSING_FLAGS = {
    "config": Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take flags from this YAML or JSON file. Typed flags win.")
    ],
    "log_level": Annotated[
        logs.Level | None,
        typer.Option(
            metavar="LEVEL",
            case_sensitive=False,
            callback=logs.set_level,
            help="debug, info (the default), warning, error or critical.",
        ),
    ],
}


@dataclass(frozen=True)
class Settings:
    """What the shared flags asked for. An option that is absent keeps the default of the Python API."""

    model: str | None  # from --model
    llm_options: dict[str, Any]
    sampling_options: dict[str, Any]

    def choose_model(self, argument: str | None) -> str:
        if argument is not None and self.model is not None:
            raise InvalidInputError(f"give the model once, not as both {argument!r} and --model {self.model!r}")
        if not (model := argument or self.model):
            raise InvalidInputError("name a model: a Hub name (owner/name) or a folder")
        return model

    def with_draft(self, name: str) -> Settings:
        """These settings, as if --speculative-model had been given too."""
        speculation = dict(self.llm_options.get("speculative_config", {}))
        _set_shorthand(speculation, "speculative_model", name)
        return dataclasses.replace(self, llm_options=self.llm_options | {"speculative_config": speculation})


def with_option_flags(
    *, without: Collection[str] = (), takes_images: bool = False, **defaults: Any
) -> Callable[[Command], Command]:
    """Give a command a flag for each option of `LLM` and `SamplingParams`. It gets them as its `settings` parameter.

    `without` names the options that make no sense for this command, and `defaults` overrides their default values.
    """
    without = {*without, *(() if takes_images else ImageConfig.names())}

    def decorate(command: Command) -> Command:
        flags = {name: flag for name, flag in _flags(defaults).items() if name not in without}

        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {name: flag.read(values.pop(name)) for name, flag in flags.items()}
            options = defaults | {name: value for name, value in given.items() if value is not None}
            own_values = {name: value for name, value in values.items() if name not in _PARSING_FLAGS}
            command(settings=_settings(options), **own_values)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [own[name] for name in own if name != "settings"]
        parameters += [_keyword(name, annotation) for name, annotation in _PARSING_FLAGS.items()]
        parameters += [flag.parameter() for flag in flags.values()]
        # typer reads a command's flags from these two attributes.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


@dataclass(frozen=True)
class _Flag:
    name: str
    types: tuple[Any, ...]  # the members of the field's annotation, without None
    default: Any
    heading: str

    def parameter(self) -> inspect.Parameter:
        spelling, default = spelling_of(self.name), self.default
        shown = default is not dataclasses.MISSING and default is not None and default is not False
        option = typer.Option(
            f"{spelling}/--no-{spelling[2:]}" if self.types == (bool,) and default is not False else spelling,
            *([_SHORT_FLAGS[self.name]] if self.name in _SHORT_FLAGS else []),
            help=HELP.get(self.name, "") + (f" Default: {'on' if default is True else default}." if shown else ""),
            metavar="JSON" if self._of_kind(Mapping) else "TOKENS" if self.name in _TOKEN_COUNTS else None,
            show_default=False,
            rich_help_panel=self.heading,
        )
        return _keyword(self.name, Annotated[self._parsed_type() | None, option])

    def read(self, value: Any) -> Any:
        """The option's value from what typer parsed, or None if the flag was not given."""
        if not isinstance(value, str):
            return value
        if mapping := self._of_kind(Mapping):
            entries = json_object(self.name, value)
            integer_keys = get_args(mapping)[0] is int  # JSON's keys are always strings
            return {_integer_if_one(key): entry for key, entry in entries.items()} if integer_keys else entries
        if self.name == "max_model_len" and value.lower() in ("auto", "-1"):
            return None  # vLLM's words for as long as fits, which is the default here
        if self.name in _TOKEN_COUNTS:
            return _token_count(value)
        return _integer_if_one(value) if int in self.types else value

    def _parsed_type(self) -> Any:
        if sequence := self._of_kind(Sequence):
            return list[get_args(sequence)[0]]  # type: ignore[misc]
        is_simple = self.types in ((bool,), (int,), (float,)) and self.name not in _TOKEN_COUNTS
        return self.types[0] if is_simple else str

    def _of_kind(self, kind: type) -> Any:
        return next((member for member in self.types if get_origin(member) is kind), None)


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flags(defaults: Mapping[str, Any]) -> dict[str, _Flag]:
    flags: dict[str, _Flag] = {}
    for heading, source, chosen in _SOURCES:
        hints = get_type_hints(source)
        for field in dataclasses.fields(source):
            is_option = field.init and not field.name.startswith("_")
            if is_option and (chosen is None or field.name in chosen):
                hint = hints[field.name]
                members = get_args(hint) if isinstance(hint, UnionType) else (hint,)
                types = tuple(member for member in members if member is not NoneType)
                default = defaults.get(field.name, field.default)
                flags.setdefault(field.name, _Flag(field.name, types, default, heading))
    return flags


def _settings(options: dict[str, Any]) -> Settings:
    model = options.pop("model", None)
    for name in SHORTHANDS:
        if name in options:
            _set_shorthand(options.setdefault("speculative_config", {}), name, options.pop(name))
    if options.get("speculative_config", {}).get("proposer"):
        # Let a proposer be imported from the current folder, as under `python -m`. The folder goes last on the path, so
        # that it shadows no installed package.
        sys.path.append(os.getcwd())
    sampling = {name: options.pop(name) for name in SamplingParams.names() if name in options}
    return Settings(model, options, sampling)


def _set_shorthand(speculation: dict[str, Any], name: str, value: object) -> None:
    key = SHORTHANDS[name]
    if speculation.setdefault(key, value) != value:
        raise InvalidInputError(f"{spelling_of(name)} and {key!r} in --speculative-config disagree; give one")


def api_key_or_variable(flag: str | None) -> str | None:
    """An empty key is refused, since it is likely an unset variable, and would leave a server open."""
    key = os.environ.get("HWSPEC_API_KEY") if flag is None else flag
    if key is None:
        return None
    key = key.strip()  # a secret read from a file often ends with a line feed
    if not (key and key.isascii() and key.isprintable()):
        raise InvalidInputError(
            f"{'HWSPEC_API_KEY' if flag is None else '--api-key'} must be printable ASCII, not empty"
        )
    return key


def json_object(name: str, text: str) -> dict[str, Any]:
    return parse_json_object(spelling_of(name), text)[0]


def _token_count(text: str) -> int | str:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", text):
        return int(Decimal(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return _integer_if_one(text.removesuffix(".0"))


def _integer_if_one(text: str) -> int | str:
    """`text` as an integer if it is one. Other text is left for the option's own check to accept or refuse."""
    try:
        return int(text)
    except ValueError:
        return text


def spelling_of(name: str) -> str:
    return "--" + name.replace("_", "-")
