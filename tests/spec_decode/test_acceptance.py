import itertools
from collections import Counter

import pytest
import torch
from scipy import stats

from hwspec import SamplingParams
from tests import tiny
from tests.listener import Listener
from tests.scripted import greedy, tokens

PROMPT = [3, 4, 5, 3, 4, 0, 1, 2, 3]
DRAWS, LENGTH = 3000, 4


def small_model(seed):
    return tiny.make_model(seed=seed, vocab_size=6, initializer_range=0.1)


@torch.no_grad()
def true_probabilities(top_k):
    """The probability of every text of LENGTH tokens under the processed target."""
    texts = torch.tensor(list(itertools.product(range(6), repeat=LENGTH)))
    logits = small_model(0)(torch.cat((torch.tensor(PROMPT).expand(len(texts), -1), texts), 1)).logits
    logits = logits[:, len(PROMPT) - 1 : -1] / 0.8
    logits[logits < logits.topk(top_k).values[..., -1:]] = -torch.inf
    probabilities = logits.softmax(-1).gather(2, texts[..., None]).double().prod(1)[:, 0]
    return {tuple(text): p for text, p in zip(texts.tolist(), probabilities.tolist(), strict=True) if p}


@pytest.mark.parametrize("top_k", [2, 3])
@pytest.mark.parametrize("method", ["draft_model", "ngram", "stacked"])
@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
def test_sampled_texts_follow_the_targets_distribution(make_llm, tmp_path, acceptance, method, top_k):
    config = {"acceptance": acceptance, "num_speculative_tokens": 2}
    if method == "stacked":  # One batch then has drafts that were drawn, and drafts that are certain.
        config["proposer"] = Listener(lambda token_ids, k: [token_ids[-1]] * k * (token_ids[-1] % 2))
    if method == "ngram":
        config |= {"method": "ngram", "prompt_lookup_min": 1}
    else:
        config["model"] = tiny.save(tmp_path / "draft", tiny.perturbed(small_model(0), 0.06), None)
    llm = make_llm(tiny.save(tmp_path / "target", small_model(0), None), speculative_config=config)
    params = SamplingParams(n=DRAWS, seed=0, temperature=0.8, top_k=top_k, max_tokens=LENGTH, ignore_eos=True)
    counts = Counter(map(tuple, tokens(llm.generate({"prompt_token_ids": PROMPT}, params))))

    expected = true_probabilities(top_k)
    assert set(counts) <= set(expected)
    scale = DRAWS / sum(expected.values())
    assert stats.chisquare([counts[text] for text in expected], [p * scale for p in expected.values()]).pvalue > 0.001
    assert 200 < llm.stats().num_accepted_tokens_per_pos[0] < llm.stats().num_drafts - 200  # both outcomes occurred


def test_rejection_keeps_greedy_and_undrafted_requests_exact(make_llm, draft):
    llm = make_llm(speculative_config={"model": draft, "acceptance": "rejection", "num_speculative_tokens": 3})
    params = [greedy(max_tokens=40), greedy(temperature=1, seed=1, speculative=False), greedy(temperature=1, seed=1)]
    assert tokens(llm.generate(["Hi"] * 3, params))[:2] == tokens(make_llm().generate(["Hi"] * 3, params))[:2]


def test_rejection_accepts_all_of_a_draft_that_equals_the_target(make_llm, target):
    config = {"model": target, "quantization": None, "acceptance": "rejection", "num_speculative_tokens": 3}
    llm = make_llm(speculative_config=config)
    llm.generate(["a", "bc", "def"], [greedy(temperature=1, seed=2, top_p=0.9, max_tokens=n) for n in (7, 20, 42)])
    assert llm.stats().acceptance_rate == 1
