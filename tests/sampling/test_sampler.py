"""The engine's tokens against a slow sampler written from the docs, over transformers' logits."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from hwspec import InvalidInputError, SamplingParams
from hwspec.ops.noise import choice_seed, gumbel
from tests import tiny
from tests.scripted import tokens

PROMPT = tiny.prompt(9)


def noise(seed, position, token):
    def fmix(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ x >> shift) * factor % 2**32
        return x ^ x >> 16

    key = (seed + position * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        key = (key ^ key >> shift) * factor % 2**64
    key ^= key >> 31
    bits = fmix(fmix(token ^ key % 2**32) ^ key >> 32)
    return -math.log(-math.log1p(-((bits >> 1) + 0.5) / 2**31))


def process(logits, params, prompt, output):
    scores, counts = dict(enumerate(logits)), Counter(output)
    for token in scores:
        scores[token] += (params.logit_bias or {}).get(token, 0)
        if token in prompt or token in counts:
            scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= params.frequency_penalty * counts[token] + params.presence_penalty * (token in counts)
        scores[token] /= params.temperature or 1
    ranked = sorted(scores, key=scores.get, reverse=True)
    weights = {token: math.exp(scores[token] - scores[ranked[0]]) for token in ranked}
    ranked = [token for token in ranked if weights[token] >= params.min_p][: params.top_k or None]
    before = np.cumsum([0] + [weights[token] for token in ranked])
    return {
        token: scores[token] for token, mass in zip(ranked, before, strict=False) if mass < params.top_p * before[-1]
    }


@torch.no_grad()
def reference(model, params, prompt):
    output, seed = [], choice_seed(params.seed, 0)
    while len(output) < params.max_tokens:
        scores = process(model(torch.tensor([prompt + output])).logits[0, -1].tolist(), params, prompt, output)
        position = len(prompt) + len(output)
        output.append(max(scores, key=lambda t: scores[t] + (noise(seed, position, t) if params.temperature else 0)))
    return output


SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6},
    {"top_k": 3},
    {"top_p": 0.3},
    {"min_p": 0.3},
    {"temperature": 2.0, "min_p": 0.2, "top_k": 20, "top_p": 0.6},
    {"logit_bias": {5: 4.0, 6: 5.0, 7: -math.inf}},
    {"temperature": 0, "logit_bias": {5: 8.0, 6: 7.0}, "frequency_penalty": 0.7},
    {"temperature": 0, "logit_bias": {5: 5.0, 6: 4.5}, "presence_penalty": 2.0},
    {"temperature": 0, "presence_penalty": -2.0, "frequency_penalty": -0.5},
    {"temperature": 0.5, "repetition_penalty": 0.4},
]


@pytest.mark.parametrize("speculation", [None, "coupled"])
def test_a_batch_of_every_setting_follows_the_reference(make_llm, draft, speculation):
    llm = make_llm(
        speculative_config=speculation and {"model": draft, "num_speculative_tokens": 3}, max_num_seqs=7
    )  # slots are reused
    params = [SamplingParams(seed=3, max_tokens=14, ignore_eos=True, **settings) for settings in SETTINGS]
    model = tiny.make_model()
    expected = [reference(model, each, PROMPT["prompt_token_ids"]) for each in params]
    assert tokens(llm.generate([PROMPT] * len(params), params)) == expected
    assert len(set(map(tuple, expected))) == len(expected)  # each setting matters


def test_noise_is_gumbel_and_independent_across_keys():
    seeds, positions = torch.tensor([1, 1, 2, -(2**63)]), torch.tensor([0, 1, 0, 7])
    draws = gumbel(seeds, positions, 50_000).double().numpy()
    assert draws[3, :20] == pytest.approx([noise(2**63, 7, token) for token in range(20)], abs=1e-4)
    assert stats.kstest(draws.ravel(), "gumbel_r").pvalue > 0.01
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)).max() < 0.02


def test_logprobs_are_those_of_the_unprocessed_logits(make_llm):
    params = SamplingParams(temperature=3, seed=0, logit_bias={9: 2}, logprobs=3, prompt_logprobs=2, ignore_eos=True)
    llm = make_llm(max_num_batched_tokens=4, block_size=2)
    llm.generate(PROMPT)  # a cached prefix must not hide the prompt's logprobs
    (output,) = llm.generate(PROMPT, params)
    choice = output.outputs[0]
    text = output.prompt_token_ids + choice.token_ids
    with torch.no_grad():
        expected = tiny.make_model()(torch.tensor([text])).logits[0].log_softmax(-1)

    assert output.prompt_logprobs[0] is None
    entries = [(entry, 2) for entry in output.prompt_logprobs[1:]] + [(entry, 3) for entry in choice.logprobs]
    for (entry, top), row, token in zip(entries, expected[:-1], text[1:], strict=True):
        assert set(entry) == {token, *row.topk(top).indices.tolist()}
        for key, value in entry.items():
            assert value.logprob == pytest.approx(row[key].item(), abs=1e-4)
            assert value.rank == 1 + (row > row[key]).sum()
            assert value.decoded_token == llm.get_tokenizer().decode([key])
    total = sum(expected[position - 1, text[position]] for position in range(9, len(text)))
    assert choice.cumulative_logprob == pytest.approx(total.item(), abs=1e-3)


def test_seeds_decide_the_text_and_nothing_else_does(make_llm):
    llm, seeded, unseeded = make_llm(), SamplingParams(seed=7, n=3, ignore_eos=True), SamplingParams(ignore_eos=True)
    alone = tokens(llm.generate(PROMPT, seeded))
    first, *among, last = tokens(llm.generate([PROMPT] * 3, [unseeded, seeded, unseeded]))
    assert among == alone
    assert len({*map(tuple, alone), tuple(first), tuple(last)}) == 5


def test_the_engines_seed_makes_unseeded_requests_repeatable(make_llm):
    first, again, other = (tokens(make_llm(seed=seed).generate([PROMPT] * 2)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-6},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 1, "seed": -(10**30)},
        {"top_k": 10**30, "temperature": 0, "max_tokens": 10**30, "min_tokens": 10**30},
    ],
    ids=str,
)
def test_extreme_settings_come_to_greedy(make_llm, settings):
    llm = make_llm(max_model_len=20)
    params = [SamplingParams(**{"ignore_eos": True} | each) for each in (settings, {"temperature": 0})]
    extreme, expected = tokens(llm.generate([PROMPT] * 2, params))
    assert extreme == expected


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (math.nan, math.inf, -1, "1", None, True)),
        *({"max_tokens": value} for value in (0, 1.5)),
        *({"stop": value} for value in ("", [""], [1], 3, ["x"] * 257, "x" * 5000)),
        *({"logit_bias": value} for value in ({"1": 1}, {1: math.nan}, {1: math.inf}, [1])),
        *({"stop_token_ids": value} for value in (2, "2", [1.0])),
        {"n": 0},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.1},
        {"seed": 0.5},
        {"min_tokens": 17},
        {"logprobs": 10**6},
        {"prompt_logprobs": -1},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"ignore_eos": "no"},
    ],
    ids=lambda settings: str(settings)[:40],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(InvalidInputError, match=next(iter(settings))):
        SamplingParams(**settings)
