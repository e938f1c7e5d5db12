"""Giving a request the compiled grammar of its `structured_outputs` and its tools, on the caller's thread."""

from __future__ import annotations

import copy
import threading
from dataclasses import replace

from hwspec.engine.prompts import PromptReader
from hwspec.errors import InvalidInputError
from hwspec.sampling.grammars.answers import write_answer
from hwspec.sampling.grammars.compiler import Compiler, Grammar, fault_of
from hwspec.sampling.grammars.lark import Rules
from hwspec.sampling.grammars.params import structure_of
from hwspec.sampling.grammars.tokens import TokenTable
from hwspec.sampling.params import SamplingParams, rules_of, set_rules
from hwspec.text.answers.form import AnswerForm
from hwspec.workers.info import WorkerInfo


class Constraints:
    """Compiles the grammars of one model's requests. Any thread may call it."""

    def __init__(self, reader: PromptReader, info: WorkerInfo) -> None:
        self._reader, self._info = reader, info
        self._compiler: Compiler | None = None  # made for the first grammar, which takes about half a second
        self._lock = threading.Lock()

    def table(self) -> TokenTable:
        assert self._compiler is not None
        return self._compiler.table

    def apply(self, params: SamplingParams, form: AnswerForm) -> SamplingParams:
        """A copy of checked `params` with the grammar of `form`, or the same ones if it needs none."""
        if not form.needs_grammar:
            return params
        what = "structured_outputs" if form.is_structured else "a required or strict tool call"
        if params.ignore_eos:
            raise InvalidInputError(
                f"ignore_eos cannot go with {what}, since nothing may follow the end of its grammar"
            )
        compiler = self._compiler_for(what)
        try:
            grammar = self._compile(compiler, params, form, loose=False)
        except InvalidInputError:
            if not form.toolset or all(tool.strict for tool in form.toolset.callable.values()):
                raise
            grammar = self._compile(compiler, params, form, loose=True)
        special_stops = tuple(compiler.table.special_token_ids.intersection(params.stop_token_ids or ()))
        constrained = copy.copy(params)
        set_rules(constrained, replace(rules_of(params), grammar=grammar, special_stop_tokens=special_stops))
        return constrained

    def _compile(self, compiler: Compiler, params: SamplingParams, form: AnswerForm, loose: bool) -> Grammar:
        structure = structure_of(params.structured_outputs)
        rules = Rules(self._reader.encoder("a grammar").vocabulary)
        source = write_answer(rules, structure, form, loose)
        if (compiled := compiler.compile(source).result()).start.is_error():
            whole = f"structured_outputs.{structure.kind}" if structure else "tools"
            raise InvalidInputError(rules.explain(fault_of(compiled.start), whole))
        return Grammar(source, compiled)

    def _compiler_for(self, what: str) -> Compiler:
        if not self._reader.tokenizer(what).is_fast:
            raise InvalidInputError(f"{what} needs a model with a tokenizer.json")
        if not self._info.eos_token_ids:
            raise InvalidInputError(f"{what} needs a model with an EOS token, to end the answer")
        with self._lock:
            if self._compiler is None:
                table = TokenTable(self._reader.encoder(what), self._info.vocab_size, self._info.eos_token_ids)
                self._compiler = Compiler(table)
        return self._compiler
