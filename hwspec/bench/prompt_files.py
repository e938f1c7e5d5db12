"""Reading prompts, or text to train on, from text and JSONL files."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from hwspec.errors import InvalidInputError
from hwspec.options import refusal

Prompt = str | list[dict[str, Any]]  # text, or a conversation
_Item = TypeVar("_Item")

MAX_FILE_BYTES = 64 * 2**20
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_KEYS = ("turns", "prompt", "messages")
_ROLES = ("system", "user", "assistant", "tool")
_OPENS_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:')


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """One prompt from each line that is not blank."""
    path = Path(path)
    content = _read_file(path, _prompt_of, "save its prompts as .txt, one a line, or as .jsonl")
    prompts: list[Prompt] = [line for _, line in _lines(content)] if isinstance(content, str) else content
    if not prompts:
        raise InvalidInputError(f"{path} has no prompts")
    return prompts


def read_documents(path: Path) -> list[str]:
    """The text of each JSONL line, or all of a plain file as one document."""
    content = _read_file(path, _document_of, "save its text as .txt, or as .jsonl")
    return [content] if isinstance(content, str) else content


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, str(path))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None


def read_text(file: BinaryIO, name: str) -> str:
    """All of a UTF-8 file, with every kind of line ending as a line feed."""
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInputError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = re.sub(r"\r+\n|\r", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InvalidInputError(f"{name}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidInputError(f"{name}, line {line}: a NUL byte, so this is not UTF-8 text; save it as UTF-8")
    return text


def as_conversation(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _read_file(path: Path, item_of: Callable[[object], _Item], table_advice: str) -> str | list[_Item]:
    """A plain file's text, or an item for each line of JSONL. A file is JSONL if its name or its first line says so."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise InvalidInputError(f"{path} is a table; {table_advice}")
    text = read_text_file(path)
    _, first = next(_lines(text), (0, ""))
    if path.suffix.lower() not in _JSONL_SUFFIXES and not _OPENS_OBJECT.match(first):
        return text
    items = []
    for number, line in _lines(text):
        try:
            items.append(item_of(_parsed(line)))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, line {number}: {error}") from None
    return items


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    # Not splitlines(), which also splits at characters that a JSON string may hold. Concatenated files can have a BOM
    # at the start of any line.
    stripped = (line.removeprefix("\ufeff").strip() for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(stripped, 1) if line)


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInputError(f"not valid JSON ({cause}); JSONL has one whole object or string on each line")


def _prompt_of(record: object) -> Prompt:
    if isinstance(record, str):
        return _text("the prompt", record)
    if not isinstance(record, dict):
        raise refusal("each line", "one JSON object or string", record)
    match [key for key in _KEYS if record.get(key) is not None]:
        case ["turns"]:
            if not (isinstance(turns := record["turns"], list) and turns):
                raise refusal("'turns'", "a list of strings", turns)
            return _text("the first of 'turns'", turns[0])
        case ["prompt"]:
            return _text("'prompt'", record["prompt"])
        case ["messages"]:
            return _conversation(record["messages"])
        case []:
            raise refusal("one of the keys", "'turns', 'prompt' or 'messages', with a value", list(record))
        case keys:
            raise InvalidInputError(f"it has {' and '.join(map(repr, keys))}; keep the one to use")


def _document_of(record: object) -> str:
    if not isinstance(record, str | dict):
        raise refusal("each line", "one JSON object or string", record)
    if isinstance(record, dict) and "text" not in record:
        if key := next((key for key in _KEYS if key in record), None):
            raise InvalidInputError(f"it has {key!r} and no 'text'; give a file of prompts to --prompts")
        raise refusal("one of the keys", "'text'", list(record))
    text = record if isinstance(record, str) else record["text"]
    if not isinstance(text, str):
        raise refusal("'text'", "a string", text)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInputError("the text has half of a surrogate pair, so it is not valid Unicode") from None
    return text


def _conversation(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages
    ):
        raise refusal("'messages'", "a list of objects with a 'role' and a 'content'", messages)
    for message in messages:  # a chat template would treat "User" as an unknown role
        if (role := unicodedata.normalize("NFKC", str(message["role"])).strip(" .").lower()) in _ROLES:
            message["role"] = role
    while messages and messages[-1]["role"] == "assistant":  # drop a data set's reference answer: the model writes it
        messages.pop()
    if not messages:
        raise InvalidInputError("'messages' has nothing to answer")
    return messages


def _text(name: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise refusal(name, "a string that is not blank", value)
    return value
