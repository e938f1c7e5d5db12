"""From a conversation and its tools to the prompt's text, and the form of its answer."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hwspec.config import EngineConfig
from hwspec.options import refusal
from hwspec.text.answers.form import AnswerForm
from hwspec.text.chat import ChatTemplate
from hwspec.text.image_parts import PRIVATE_USE, ImagePlaceholders
from hwspec.text.messages import read_message, with_joined_parts
from hwspec.text.reasoning import PARSERS, Reasoning, find_reasoning
from hwspec.text.tools.formats import FORMATS, HERMES, find_format
from hwspec.text.tools.teaching import Abilities, teach
from hwspec.text.tools.toolset import Toolset
from hwspec.text.typed_tokens import ChatText, TypedTokenFinder
from hwspec.text.vocabulary import Vocabulary


def check_parsers(config: EngineConfig) -> None:
    for option, known in ("tool_call_parser", list(FORMATS)), ("reasoning_parser", list(PARSERS)):
        if (name := getattr(config, option)) not in (None, *known):
            raise refusal(option, "one of " + ", ".join(map(repr, known)), name)


class Renderer:
    """Renders conversations for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, config: EngineConfig) -> None:
        check_parsers(config)
        self._tokenizer, self._typed_tokens = tokenizer, TypedTokenFinder(vocabulary)
        self._call_parser, self._reasoning_parser = config.tool_call_parser, config.reasoning_parser
        self._added_tokens = vocabulary.added_ids
        self._abilities: dict[str, Abilities] = {}  # of the last template, by its source
        # A special token in a message counts as typed. So one that `teach` writes there has a secret placeholder,
        # which is as long as the token, and leaves the places of the typed ones as they are.
        special = {tag for format in FORMATS.values() for tag in format.tags} & vocabulary.special_ids.keys()
        self._placeholders = {tag: "".join(chr(secrets.choice(PRIVATE_USE)) for _ in tag) for tag in special}

    def render(
        self,
        conversation: Sequence[object],
        toolset: Toolset | None,
        options: Mapping[str, Any],
        check_size: Callable[[str], None],
        images: ImagePlaceholders | None = None,
    ) -> tuple[ChatText, AnswerForm]:
        """`options` are the template's. `check_size` sees the text before more time is spent on it.

        `images` gets the conversation's images, each of which has its token in the text.
        """
        if images:
            conversation = images.hide(conversation)
        template = ChatTemplate.of(self._tokenizer, options, has_tools=bool(toolset and toolset.declared))
        form, tools = AnswerForm(), []
        if toolset:
            known = find_format(self._call_parser, template.source)
            form = AnswerForm(toolset=toolset if toolset.callable else None, format=known or HERMES)
            able, declared = self._abilities_of(template, known is not None), list(toolset.declared.values())
            conversation = teach([*map(read_message, conversation)], declared, form.format, able, self._placeholders)
            tools = [tool.for_template() for tool in declared if able.tools]
        messages, text = template.fit(conversation, tools, images)
        check_size(text)
        chat = self._typed_tokens.find(template, messages, text)
        for tag, placeholder in self._placeholders.items() if toolset else ():
            chat = replace(chat, text=chat.text.replace(placeholder, tag))
        if images:
            chat = replace(chat, text=images.reveal(chat.text))
        return chat, replace(form, reasoning=self._reasoning(template, conversation[-1], chat.text))

    def _abilities_of(self, template: ChatTemplate, has_known_format: bool) -> Abilities:
        if not (able := self._abilities.get(template.source)):
            able = Abilities.of(replace(template, options={"add_generation_prompt": True}), has_known_format)
            self._abilities = {template.source: able}
        return able

    def _reasoning(self, template: ChatTemplate, last_message: object, text: str) -> Reasoning | None:
        reasoning = find_reasoning(self._reasoning_parser, template.source, self._added_tokens)
        if is_continued := bool(template.options.get("continue_final_message")):
            text = with_joined_parts(read_message(last_message)).get("content", "") or text
        return reasoning and reasoning.after(text, is_continued)
