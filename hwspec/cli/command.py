"""A typer command that also takes vLLM's spellings and a config file, and that drops no repeated flag silently."""

from __future__ import annotations

import copy
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from hwspec.cli.arguments import Arguments, Flag, Spelling, Value, parse_json_object, set_json_key, sort_arguments
from hwspec.cli.config_file import Entry, read_config
from hwspec.cli.flags import SHORTHANDS, spelling_of
from hwspec.cli.vllm_flags import check_asks_for_nothing, vllm_spellings
from hwspec.errors import InvalidInputError
from hwspec.source.gguf.naming import parse_name

logger = logging.getLogger(__name__)

_CONFIG, _MODEL = Flag("--config"), Flag("--model")
_SPECULATIVE_CONFIG = Flag("--speculative-config", takes_json=True)
_SHORTHAND_KEYS = {spelling_of(name): key for name, key in SHORTHANDS.items()}

Values = dict[Flag, list[Value]]


class Command(TyperCommand):
    """Merges the typed flags with the file's, and hands typer one plain command line to convert and check."""

    _config_path: Path | None = None
    _from_file: Mapping[Flag, Entry] = {}  # the file's entries that no typed flag overrides

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spellings = self._spellings()
        arguments = sort_arguments(args, spellings)
        if arguments.unknown:  # typer shows the help for --help, and suggests a flag for anything else
            _refuse_keys_as_flags(arguments.unknown, spellings)
            super().parse_args(ctx, [*arguments.unknown])
            raise InvalidInputError(f"write each flag and its value apart, not as {arguments.unknown[0]}")
        if paths := arguments.values.pop(_CONFIG, None):
            if len(paths) > 1:
                raise InvalidInputError("--config takes one file")
            self._config_path = Path(str(paths[0]))
        typed, dropped = _last_values(arguments)
        if self._config_path:
            entries = read_config(self._config_path, spellings)
            if self._names_model(arguments.positional):
                entries.pop(_MODEL, None)
            self._from_file = _not_overridden(entries, typed, arguments)
        values = {flag: entry.values for flag, entry in self._from_file.items()} | typed
        for flag, key, value in arguments.json_keys:
            values.setdefault(flag, [{}])
            set_json_key(_object_of(flag, values), key, value)
        rest = self._convert(ctx, [*_words(self._without_vllm_flags(values)), "--", *arguments.positional])
        if dropped:  # only here, once --log-level is in effect
            logger.warning("given more than once, so only the last counts: %s", ", ".join(dropped))
        return rest

    def invoke(self, ctx: Any) -> Any:
        """Most values are checked only where they are used, and that code knows of no file."""
        try:
            return super().invoke(ctx)
        except InvalidInputError as error:
            if keys := [entry.key for entry in self._from_file.values() if _is_mentioned(entry, str(error))]:
                raise InvalidInputError(f"{error} (set in {self._config_path}: {', '.join(keys)})") from None
            raise

    def _without_vllm_flags(self, values: Values) -> Values:
        for flag in values:
            if flag.is_vllm_only:
                try:
                    check_asks_for_nothing(flag, values[flag][-1])
                except InvalidInputError as error:
                    raise InvalidInputError(f"{self._source_of(flag)}: {error}") from None
        return {flag: values[flag] for flag in values if not flag.is_vllm_only}

    def _source_of(self, flag: Flag) -> str:
        return f"{self._config_path}: {self._from_file[flag].key}" if flag in self._from_file else flag.name

    def _convert(self, ctx: Any, words: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, words)
        except typer.BadParameter as error:
            for flag in self._from_file:
                if error.param and flag.name in error.param.opts:
                    raise InvalidInputError(f"{self._source_of(flag)}: {error.message}") from None
            raise

    def _spellings(self) -> dict[str, Spelling]:
        spellings: dict[str, Spelling] = {}
        for option in self.params:
            if isinstance(option, TyperOption):
                name = next(name for name in option.opts if name.startswith("--"))
                off = next(iter(option.secondary_opts), None)
                flag = Flag(name, option.is_flag, off, option.multiple, takes_json=option.metavar == "JSON")
                spellings |= dict.fromkeys(option.opts, Spelling(flag))
                if flag.is_switch:  # any switch can be turned off, since a config file may have turned it on
                    spellings.setdefault(off or f"--no-{name[2:]}", Spelling(flag, negates=True))
        takes_options = _CONFIG.name in spellings  # all commands but those about backends
        return (vllm_spellings() if takes_options else {}) | spellings  # a command's own flag wins

    def _names_model(self, positional: list[str]) -> bool:
        """Whether the first word is a model. Where the words may also be prompts, it has to look like one."""
        if not positional:
            return False
        takes_prompts = any(parameter.nargs == -1 for parameter in self.params)
        return not takes_prompts or _looks_like_model(positional[0])


def _refuse_keys_as_flags(words: list[str], spellings: Mapping[str, Spelling]) -> None:
    """For --topk, typer would suggest --top-k, which changes the text."""
    if {"-h", "--help"} & set(words):
        return
    from hwspec.assembly import option_with_key  # This imports torch, which help does without.

    for word in words:
        key = word.partition("=")[0].lstrip("-").removeprefix("no-").replace("-", "_")
        if (outer := option_with_key(key)) and (flag := spelling_of(outer)) in spellings:
            raise InvalidInputError(f"{key!r} is a key of {flag}; write {flag}.{key} VALUE")


def _looks_like_model(word: str) -> bool:
    """A path or a Hub name, maybe with a tag as in "owner/model:Q4_K_M", or a model that is in this folder."""
    if re.fullmatch(r"[\w.~-]*(/[\w.-]*)+(:\w[\w./+-]*)?|\S+\.gguf", word):
        return True
    if gguf := parse_name(word):
        return os.path.exists(word if gguf.file else gguf.place)
    return os.path.isfile(os.path.join(word, "config.json"))


def _last_values(arguments: Arguments) -> tuple[Values, list[str]]:
    """The typed values that count, with JSON parsed, and the flags and JSON keys that lost a value to a later one."""
    typed: Values = {}
    dropped = []
    for flag, values in arguments.values.items():
        typed[flag] = values if flag.repeats else values[-1:]
        if any(value not in typed[flag] for value in values):
            dropped.append(flag.name)
        if flag.takes_json:
            entries, repeated = parse_json_object(flag.name, str(values[-1]))
            typed[flag] = [entries]
            dropped += [f"{key!r} in {flag.name}" for key in repeated]
    objects = {flag: copy.deepcopy(_object_of(flag, typed)) for flag, _, _ in arguments.json_keys}
    dropped += [
        f"{flag.name}.{key}" for flag, key, value in arguments.json_keys if set_json_key(objects[flag], key, value)
    ]
    return typed, dropped


def _not_overridden(entries: dict[Flag, Entry], typed: Values, arguments: Arguments) -> dict[Flag, Entry]:
    """The command line wins, also where one side has a key of --speculative-config and the other its shorthand."""
    typed_keys = {
        *_object_of(_SPECULATIVE_CONFIG, typed),
        *(key for flag, key, _ in arguments.json_keys if flag == _SPECULATIVE_CONFIG),
    }
    kept = {
        flag: entry
        for flag, entry in entries.items()
        if flag not in typed and _SHORTHAND_KEYS.get(flag.name) not in typed_keys
    }
    in_file = _object_of(_SPECULATIVE_CONFIG, {flag: entry.values for flag, entry in kept.items()})
    for flag in typed:
        if flag.name in _SHORTHAND_KEYS:
            in_file.pop(_SHORTHAND_KEYS[flag.name], None)
    return kept


def _object_of(flag: Flag, values: Values) -> dict[str, Any]:
    (entries,) = values.get(flag, [{}])
    assert isinstance(entries, dict)
    return entries


def _words(values: Values) -> Iterator[str]:
    for flag, flag_values in values.items():
        for value in flag_values:
            if not isinstance(value, bool):
                yield from (flag.name, value if isinstance(value, str) else json.dumps(value))
            elif switch := flag.name if value else flag.off:
                yield switch


def _is_mentioned(entry: Entry, message: str) -> bool:
    """Whether a refusal has the entry's key, a key inside it, or one of its values as a word."""
    words = [entry.key.replace("-", "_"), entry.key.replace("_", "-")]
    for value in entry.values:
        parts = [*value, *value.values()] if isinstance(value, dict) else [value]
        words += [part for part in parts if isinstance(part, str) and re.search(r"[^\W\d]", part)]
    return any(word in message and re.search(rf"(?<!\w)(?<!\w-){re.escape(word)}(?![\w-])", message) for word in words)
