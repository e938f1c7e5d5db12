"""What predictions, forced tokens and suffix matches gain, and what a grammar costs.

Run `python -m benchmarks.agents` with nothing else running. It fails if a goal is missed, or if speculation changes a
token.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from benchmarks.agents import workloads
from benchmarks.ratios import decode_rate, in_turn, report, same_tokens
from hwspec import LLM, RequestOutput, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=512)
BATCH, BATCH_TOKENS = 16, 48


def prediction(options: argparse.Namespace) -> bool:
    """One code edit: plain, with its own answer as the prediction, and with the old file."""
    with load(options.model, "free") as llm:

        def run(**fields: object) -> RequestOutput:
            return llm.chat(workloads.user(workloads.EDIT), replace(GREEDY, **fields))[0]

        answer = run(prediction=workloads.OLD_FILE).outputs[0].text
        if workloads.NEW_FILE not in answer:
            raise SystemExit("the model did not write the edited file")
        variants = [
            lambda: run(speculative=False),
            lambda: run(prediction=answer),
            lambda: run(prediction=workloads.OLD_FILE),
        ]
        rounds = [same_tokens(in_turn(variants, index)) for index in range(options.rounds)]
    print("Tokens a step, exact and edited:", *(f"{tokens_per_step([each]):.1f}" for each in rounds[-1][1:]))
    rates = [[decode_rate(output) for output in outputs] for outputs in rounds]
    exact = report("An exact prediction / plain", [exact / plain for plain, exact, _ in rates], 3)
    return report("The old file / an exact prediction", [old / exact for _, exact, old in rates], 0.7) and exact


def extraction(options: argparse.Namespace) -> bool:
    """Orders to a schema, with forced tokens alone and with n-gram lookup too."""
    params, steps = replace(GREEDY, structured_outputs={"json": workloads.ORDER_SCHEMA}), []
    for method in ("free", "ngram"):
        with load(options.model, method) as llm:
            pairs = []
            for index, messages in enumerate(workloads.extractions()):
                variants = [partial(llm.chat, messages, replace(params, speculative=each)) for each in (False, True)]
                pairs.append(same_tokens([outputs[0] for outputs in in_turn(variants, index)]))
        steps.append(tokens_per_step([fast for _, fast in pairs]))
        print(f"Tokens a step with method={method!r}: {steps[-1]:.2f}, goal 1.8")
        report("  its rate / plain constrained", [decode_rate(fast) / decode_rate(plain) for plain, fast in pairs], 1)
    return min(steps) >= 1.8


def suffix(options: argparse.Namespace) -> bool:
    """Each turn runs once, so the corpus starts empty and never holds the answer itself."""
    params = replace(GREEDY, max_tokens=128)
    with load(options.model, "ngram") as with_ngram, load(options.model, "suffix") as with_suffix:
        pairs = []
        for index, messages in enumerate(workloads.agent_turns()):
            variants = [partial(llm.chat, messages, params) for llm in (with_ngram, with_suffix)]
            pairs.append([outputs[0] for outputs in in_turn(variants, index)])
        plain = with_ngram.chat(workloads.agent_turns(), replace(params, speculative=False))
    for pair, output in zip(pairs, plain, strict=True):
        same_tokens([*pair, output])
    print(f"{len({output.outputs[0].text for output in plain})} different answers in {len(plain)} turns")
    print("Tokens a step, ngram and suffix:", *(f"{tokens_per_step(each):.2f}" for each in zip(*pairs, strict=True)))
    return report("suffix / ngram", [decode_rate(second) / decode_rate(first) for first, second in pairs], 1.3)


def batch(options: argparse.Namespace) -> bool:
    """Without speculation. The schema needs more tokens than are asked for, so both batches stay full."""
    schema = {"type": "array", "items": workloads.ORDER_SCHEMA, "minItems": 4}
    params, prompts = replace(GREEDY, max_tokens=BATCH_TOKENS), (workloads.extractions() * BATCH)[:BATCH]
    with LLM(options.small_model, max_model_len=2048) as llm:

        def rate(**fields: object) -> float:
            start = time.perf_counter()
            outputs = llm.chat(prompts, replace(params, **fields), use_tqdm=False)
            return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

        variants = [partial(rate, ignore_eos=True), partial(rate, structured_outputs={"json": schema})]
        _, *rounds = (in_turn(variants, index) for index in range(3 * options.rounds + 1))
    return report(f"Constrained / unconstrained at batch {BATCH}", [held / free for free, held in rounds], 0.85)


def load(model: str, method: str) -> LLM:
    return LLM(model, speculative_config={"method": method}, max_model_len=2048)


def tokens_per_step(outputs: Sequence[RequestOutput]) -> float:
    """After the first token, which the prompt's pass gives."""
    num_tokens = sum(len(output.outputs[0].token_ids) - 1 for output in outputs)
    return num_tokens / (num_tokens - sum(output.metrics.num_kept_tokens for output in outputs))


def main() -> int:
    measures = {measure.__name__: measure for measure in (prediction, extraction, suffix, batch)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--small-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=7, metavar="N")
    options = parser.parse_args()
    met = [measures[name](options) for name in options.measures]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
