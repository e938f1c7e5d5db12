"""`hwspec generate`."""

from __future__ import annotations

import json
import re
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwspec.bench.prompt_files import Prompt, as_conversation, read_prompts, read_text
from hwspec.cli import terminal
from hwspec.cli.flags import ModelArgument, Settings, with_option_flags
from hwspec.cli.session import StreamedAnswer, acceptance_clause, complain_of, load
from hwspec.errors import InvalidInputError
from hwspec.sampling.params import SamplingParams
from hwspec.text.messages import with_parts

if TYPE_CHECKING:
    from hwspec.engine.outputs import RequestOutput
    from hwspec.llm import LLM


@with_option_flags(takes_images=True, max_tokens=None)
def generate(
    settings: Settings,
    model_argument: ModelArgument = None,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT...", help="Without any, standard input is one prompt.", show_default=False),
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="Another way to give a PROMPT.")] = None,
    file: Annotated[
        Path | None, typer.Option("--prompts", metavar="FILE", help="Text with one prompt a line, JSONL or JSON.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt through the chat template.")] = False,
    images: Annotated[
        list[str] | None,  # A Path would take a slash out of a URL.
        typer.Option("--image", metavar="FILE", help="A picture for each prompt; implies --chat. Repeat for several."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each prompt.")] = False,
) -> None:
    """Complete one prompt, streamed, or many as a batch."""
    texts = [*(arguments or ()), *(prompt or ())]
    if settings.model is not None and model_argument is not None:
        texts.insert(0, model_argument)
        model_argument = None
    model = settings.choose_model(model_argument)
    params = SamplingParams(**settings.sampling_options)
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InvalidInputError("--logprobs and --prompt-logprobs need --json")
    prompts = _gather(texts, file, chat or bool(images))
    if images:
        prompts = _with_images(prompts, images)

    with load(model, settings.llm_options) as llm:
        if not (images or isinstance(prompts[0], str) or llm.get_tokenizer().chat_template):
            raise InvalidInputError(f"{model!r} has no chat template; give plain text, without --chat")
        if len(prompts) == 1 and params.n == 1 and not as_json:
            answer = StreamedAnswer(llm, prompts[0], params)
            answer.show()
            failed = answer.failed
        else:
            failed = _complete_batch(llm, prompts, params, as_json)
    if failed:
        raise typer.Exit(1)


def _gather(texts: list[str], file: Path | None, chat: bool) -> list[Prompt]:
    """All text, or all conversations."""
    prompts: list[Prompt] = [*texts, *(read_prompts(file) if file else ())]
    if not prompts and sys.stdin is not None and not sys.stdin.isatty():
        # The line ending that `echo` and editors add is not part of the prompt.
        text = read_text(sys.stdin.buffer, "standard input").removesuffix("\n")
        prompts = [text] if text else []
    if not prompts:
        raise InvalidInputError("there is no prompt: give one after the model, with --prompts, or on standard input")
    if "" in prompts:
        raise InvalidInputError("a prompt is empty")
    if chat:
        return [as_conversation(prompt) for prompt in prompts]
    if len({type(prompt) for prompt in prompts}) > 1:
        raise InvalidInputError("some prompts are text and some are 'messages'; add --chat, or run them apart")
    return prompts


def _with_images(conversations: list[Any], files: list[str]) -> list[Any]:
    """Put the pictures before the text of each last message. A bad file shows here, before the model is loaded."""
    from hwspec.images.pictures import read_picture

    if url := next((file for file in files if re.match(r"(?i)[a-z]+://|data:", file)), None):
        raise InvalidInputError(f"--image takes a file, and no URL is fetched: {url[:80]!r}")
    pictures = [read_picture(Path(file).expanduser(), index) for index, file in enumerate(files)]
    for picture in pictures:
        picture.decode()
    parts = [{"type": "image", "image": picture} for picture in pictures]
    lasts = [with_parts(conversation[-1]) for conversation in conversations]
    return [
        [*conversation[:-1], last | {"content": [*parts, *(last.get("content") or ())]}]
        for conversation, last in zip(conversations, lasts, strict=True)
    ]


def _complete_batch(llm: LLM, prompts: list[Any], params: SamplingParams, as_json: bool) -> bool:
    """Print every answer, and say whether any failed."""
    before, start = llm.stats(), time.perf_counter()
    outputs = llm.generate(prompts, params) if isinstance(prompts[0], str) else llm.chat(prompts, params)
    seconds = time.perf_counter() - start
    for number, output in enumerate(outputs, 1):
        terminal.write(json.dumps(asdict(output)) + "\n" if as_json else _with_headings(number, output))
    choices = [choice for output in outputs for choice in output.outputs]
    num_tokens = sum(len(choice.token_ids) for choice in choices)
    line = f"{num_tokens} tokens in {seconds:.2f} s, {num_tokens / seconds:.1f} tokens/s"
    terminal.note(line + acceptance_clause(before, llm.stats()))
    errors = dict.fromkeys(choice.error for choice in choices if choice.error)
    for error in errors:
        complain_of(error)
    return bool(errors)


def _with_headings(number: int, output: RequestOutput) -> str:
    several = len(output.outputs) > 1
    return "".join(
        f"==> prompt {number}{f', answer {choice.index + 1}' if several else ''} <==\n{choice.text}\n"
        for choice in output.outputs
    )
