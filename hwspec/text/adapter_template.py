"""The chat template of an adapter, which need not lie in the same place as its tokenizer."""

from __future__ import annotations

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.source import Source, read_json
from hwspec.source.adapter import adapter_base

Template = str | dict[str, str]  # Some models have several, by name.


def adapter_template(adapter: Source) -> Template | None:
    """The adapter's own, or else its base model's."""
    base = adapter_base(adapter)
    return template_in(adapter) or (template_in(base) if base else None)


def template_in(source: Source) -> Template | None:
    """The template in the files of this source's tokenizer."""
    folder = source.fetch("chat_template.jinja", "tokenizer_config.json")
    if (file := folder / "chat_template.jinja").exists():
        try:
            return file.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"cannot read {file}: {error}") from None
    file = folder / "tokenizer_config.json"
    stated = read_json(file).get("chat_template") if file.exists() else None
    if stated is None or isinstance(stated, str):
        return stated
    try:
        return {each["name"]: each["template"] for each in stated}
    except (KeyError, TypeError):
        raise refusal(f"{file}: chat_template", "a template, or a list of named ones", stated) from None
