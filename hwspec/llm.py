"""The Python API."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import Any, Never, Self

from hwspec.engine.core import Engine
from hwspec.engine.outputs import Delta, RequestOutput, Stats
from hwspec.engine.prompts import Prompt
from hwspec.engine.request import Event
from hwspec.frontend import (
    ChatOptions,
    Checked,
    Conversation,
    Frontend,
    ParamsInput,
    PromptInput,
    ToolChoice,
    Tools,
    progress_bar,
)
from hwspec.sampling.params import SamplingParams


class LLM(Frontend):
    """A loaded model that generates text, speculatively if it is given a draft. Any thread may call it.

    >>> llm = LLM("owner/large-model", speculative_config={"model": "owner/small-model"})
    >>> llm.generate("Once upon a time", SamplingParams(max_tokens=64))[0].outputs[0].text

    `docs/api.md` lists the options. Bad input raises `InvalidInputError` before anything runs.
    """

    def __init__(self, model: str, **options: Any) -> None:
        self._load(model, options)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, each a string, a list of token ids or a dict. Outputs are in input order."""
        return self._complete(self._read_prompts(prompts, sampling_params, tokenization_kwargs, unknown), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, each a list of {"role": ..., "content": ...}."""
        options = ChatOptions(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs,
            tools,
            tool_choice,
            parallel_tool_calls,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._complete(self._read_chats(messages, sampling_params, unknown, options), use_tqdm)

    def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Delta, None, None]:
        """Yield the output for one prompt or conversation as it comes. Closing or dropping the iterator aborts it."""
        options = ChatOptions(
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._deltas(self._read_streamed(prompt, sampling_params, options))

    def stats(self) -> Stats:
        """Counts since the start, and the cache's use now. Waits for a step in progress."""
        return self._loop.call(Engine.stats)

    def check_health(self) -> None:
        """Raise `EngineDeadError` unless every rank can take a step. Waits for a step in progress."""
        self._loop.call(Engine.check_health)

    def shutdown(self) -> None:
        """Release the model. Open and later calls raise `EngineDeadError`. Safe to call twice."""
        self._shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _complete(self, checked: Sequence[Checked], use_tqdm: bool) -> list[RequestOutput]:
        outputs: dict[int, RequestOutput] = {}
        with progress_bar(len(checked), use_tqdm) as bar:
            for wave in self._waves(checked):
                first = len(outputs)
                with closing(self._run(wave, streams=False)) as events:
                    for index, output in events:
                        assert isinstance(output, RequestOutput)
                        outputs[first + index] = output
                        bar.update()
        return [outputs[index] for index in range(len(checked))]

    def _deltas(self, checked: Sequence[Checked]) -> Generator[Delta, None, None]:
        with closing(self._run(checked, streams=True)) as events:
            yield from (event for _, event in events if isinstance(event, Delta))

    def _encoded(self, prompt: Prompt) -> Prompt:
        rows = []
        for image in prompt.images:
            with self._encoding(prompt, image) as future:
                rows.append(future.result())
        return self._with_rows(prompt, rows)

    def _run(
        self, checked: Sequence[Checked], streams: bool
    ) -> Generator[tuple[int, Delta | RequestOutput], None, None]:
        """Start the requests together, and yield each event with the index of its prompt. Closing aborts them."""
        checked = [(self._encoded(prompt), params) for prompt, params in checked]
        events: SimpleQueue[tuple[int, Event]] = SimpleQueue()
        requests = self._requests(checked, events.put, streams)
        unfinished = len(requests)
        try:
            self._loop.add(requests)
            while unfinished:
                self._loop.check_process()
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, RequestOutput)
                yield index, event
        finally:
            if unfinished:
                self._loop.abort(requests)


@contextmanager
def varied(llm: LLM, depth: int | None, overlap: bool | None) -> Iterator[None]:
    """For benchmarks: temporarily fix the draft length, or turn overlap on or off. None keeps the configured value."""
    llm._loop.call(lambda engine: engine.vary(depth, overlap))
    try:
        yield
    finally:
        llm._loop.call(Engine.vary)
