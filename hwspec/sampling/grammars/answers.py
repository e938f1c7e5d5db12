"""The grammar of a whole answer: free reasoning, and then structured content or tool calls."""

from __future__ import annotations

import re

from hwspec.errors import InvalidInputError
from hwspec.sampling.grammars.calls import CallRules
from hwspec.sampling.grammars.lark import ANY_TEXT, Rules, either, literal
from hwspec.sampling.grammars.params import StructuredOutputsParams
from hwspec.text.answers.form import AnswerForm
from hwspec.text.reasoning import Reasoning

# llguidance converts GBNF in Python, in a time that grows with this product.
MAX_GBNF_RULES_TIMES_CHARS = 2**25
_GBNF_RULE = re.compile(r"^[ \t]*([\w-]+)[ \t]*::=", re.MULTILINE)
# `stop` takes back text that was already written, and a request has one temperature.
_UNSUPPORTED_ATTRIBUTE = re.compile(r"^[ \t?!]*[\w-]+[ \t]*\[[^\n]{0,200}?\b(stop|temperature)[ \t]*=", re.MULTILINE)


def write_answer(rules: Rules, structure: StructuredOutputsParams | None, form: AnswerForm, loose: bool) -> str:
    """The grammar's source. With `loose`, a tool that is not strict takes any object as its arguments."""
    answer = _content(rules, structure) if structure else ANY_TEXT
    if form.toolset:
        calls = CallRules(rules, form.format, form.toolset, loose)
        if form.toolset.must_call:
            answer = calls.at_once(form.allows_bare_calls)
        else:
            answer = either(answer, calls.at_once(form.allows_bare_calls) if structure else calls.after_text())
    return rules.source(f"{_reasoning(rules, form.reasoning)} {answer}" if form.reasoning else answer)


def _reasoning(rules: Rules, reasoning: Reasoning) -> str:
    rest = rules.text_until(reasoning.closing) + " " + literal("\n" * reasoning.num_line_feeds)
    return rest if reasoning.is_open else f"({rules.whole_tag(reasoning.opening)} {rest})?"


def _content(rules: Rules, structure: StructuredOutputsParams) -> str:
    import llguidance

    if structure.regex:
        # As in Python's `re.ASCII`, \d is a digit from 0 to 9. Otherwise it would be one of any script.
        pattern = llguidance.regex_to_lark(structure.regex, "d")
        return rules.owned_rule("structured_outputs.regex", f"/{pattern}/")
    if structure.choice:
        return rules.terminal(" | ".join(map(literal, structure.choice)))
    if structure.grammar:
        return rules.nested(_as_lark(structure.grammar.removeprefix("\ufeff")))
    schema = {"type": "object"} if structure.json_object else structure.json
    return rules.json("structured_outputs.json", schema, structure.whitespace_pattern)


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not (names := _GBNF_RULE.findall(grammar)):
        if attribute := _UNSUPPORTED_ATTRIBUTE.search(grammar):
            raise InvalidInputError(
                f"structured_outputs.grammar has a rule with {attribute[1]}=, which is not supported"
            )
        return grammar
    if "root" not in names:
        raise InvalidInputError("structured_outputs.grammar is GBNF, which starts at a rule named root, and has none")
    if grammar.count("::=") * len(grammar) > MAX_GBNF_RULES_TIMES_CHARS:
        raise InvalidInputError(
            f"structured_outputs.grammar is too large for GBNF: its rules times its characters may be at most "
            f"{MAX_GBNF_RULES_TIMES_CHARS:,}; write it in Lark"
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # It raises a bare Exception, or runs out of stack.
        raise InvalidInputError(f"structured_outputs.grammar is not valid GBNF: {str(error)[:500]}") from None
