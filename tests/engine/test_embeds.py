import numpy as np
import pytest
import torch

from hwspec import InvalidInputError, SamplingParams, WorkerConfig
from hwspec.workers import Capabilities
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.ranks import ThreadExecutor
from tests.scripted import greedy, tokens

ROWS = 0.2 * torch.randn(21, 64, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(21) % 7 >= 3
IDS = tiny.prompt(21)["prompt_token_ids"]
MIXED = {"prompt_token_ids": IDS, "prompt_embeds": ROWS, "embeds_mask": MASK}


@pytest.fixture(scope="module")
def model():
    return tiny.make_model().requires_grad_(False)


def assert_equals_transformers(model, output, inputs):
    written = model.model.embed_tokens(torch.tensor(output.outputs[0].token_ids[:-1]))
    expected = model(inputs_embeds=torch.cat((inputs, written))[None]).logits[0, len(inputs) - 1 :].log_softmax(dim=1)
    for row, wanted in zip(output.outputs[0].logprobs, expected, strict=True):
        torch.testing.assert_close(
            torch.tensor([entry.logprob for entry in row.values()]), wanted[list(row)], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("setting", ["whole", "chunked", "drafted", "two ranks", "preempted"])
def test_embeddings_give_the_logits_of_inputs_embeds(make_llm, model, target, draft, setting):
    options = {
        "chunked": {"max_num_batched_tokens": 5, "async_scheduling": True},
        "drafted": {"speculative_config": {"model": draft, "num_speculative_tokens": 3}, "max_num_batched_tokens": 16},
        "preempted": {"block_size": 4, "num_gpu_blocks_override": 13},
    }.get(setting, {})
    llm = make_llm(ThreadExecutor(CPUWorker(WorkerConfig(target)), 2) if setting == "two ranks" else target, **options)
    embedded = model.model.embed_tokens(torch.tensor(IDS))
    outputs = llm.generate(
        [{"prompt_embeds": ROWS}, MIXED, {"prompt_token_ids": IDS}], greedy(max_tokens=9, logprobs=20)
    )
    for output, inputs in zip(outputs, (ROWS, torch.where(MASK[:, None], ROWS, embedded), embedded), strict=True):
        assert_equals_transformers(model, output, inputs)
    assert (llm.stats().num_preemptions > 0) == (setting == "preempted")


def test_each_way_to_write_the_rows_is_the_same_prompt(plain):
    forms = [
        MIXED,
        MIXED | {"prompt_embeds": ROWS[MASK]},
        MIXED | {"prompt_embeds": ROWS.double()[None].requires_grad_(), "embeds_mask": MASK.long()},
        MIXED | {"prompt_embeds": ROWS.masked_fill(~MASK[:, None], torch.nan).numpy(), "embeds_mask": MASK.tolist()},
        {
            "prompt_token_ids": torch.tensor([IDS]).masked_fill(MASK, -200),
            "prompt_embeds": ROWS,
            "embeds_mask": MASK[None],
        },
        MIXED | {"prompt_embeds": list(ROWS.clone().requires_grad_())},
    ]
    first, *others = tokens(plain.generate(forms, greedy()))
    assert others == [first] * 5
    unmasked = MIXED | {"embeds_mask": np.zeros(21, bool)}
    one, other = tokens(plain.generate([unmasked, {"prompt_token_ids": IDS}], greedy()))
    assert one == other != first


def test_the_prefix_cache_shares_equal_embeddings_and_only_those(make_llm, model):
    llm, changed = make_llm(block_size=4), ROWS.clone()
    changed[9, 0] += 1
    for rows, hits in ((ROWS, 0), (ROWS, 20), (changed, 8)):
        before = llm.stats().num_prefix_hit_tokens
        (output,) = llm.generate({"prompt_embeds": rows}, greedy(max_tokens=3, logprobs=5))
        assert llm.stats().num_prefix_hit_tokens - before == hits
        assert_equals_transformers(model, output, rows)
    before = llm.stats().num_prefix_hit_tokens
    llm.generate({"prompt_token_ids": output.prompt_token_ids}, greedy(max_tokens=1))
    assert llm.stats().num_prefix_hit_tokens == before


def test_rows_are_copied_when_the_request_is_made(plain):
    rows = ROWS.clone()
    stream = plain.stream({"prompt_embeds": rows}, greedy())
    rows.zero_()
    assert [[t for delta in stream for t in delta.token_ids]] == tokens(
        plain.generate({"prompt_embeds": ROWS}, greedy())
    )


def test_placeholder_ids_are_not_penalized(plain):
    params = greedy(max_tokens=1, logit_bias={0: 50}, repetition_penalty=100)
    assert tokens(plain.generate({"prompt_embeds": ROWS}, params)) == [[0]]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_embeds": ROWS[:, :8]}, r"shape \[tokens, 64\], not float32 of shape \[21, 8\]"),
        ({"prompt_embeds": ROWS.long()}, "must be floats"),
        ({"prompt_embeds": "rows"}, "must be a tensor"),
        ({"prompt_embeds": [[1.0], [1.0, 2.0]]}, "must be a tensor"),
        ({"prompt_embeds": ROWS[:0]}, "empty"),
        ({"prompt_embeds": ROWS.repeat(13, 1)}, "too long"),
        ({"prompt_embeds": ROWS / 0}, "NaN"),
        ({"prompt_embeds": ROWS, "prompt_token_ids": IDS}, "both prompt_token_ids and embeds_mask"),
        ({"prompt_token_ids": IDS, "embeds_mask": MASK}, "both prompt_token_ids and embeds_mask"),
        (MIXED | {"embeds_mask": MASK[1:]}, "each of the 21 prompt_token_ids"),
        (MIXED | {"embeds_mask": torch.arange(21)}, "True or False"),
        (MIXED | {"prompt_embeds": ROWS[:5]}, "has 5 rows; give one for each of the 12 positions"),
        (MIXED | {"prompt_token_ids": [999] * 21}, "outside the vocabulary"),
    ],
)
def test_bad_embeddings_are_refused(plain, prompt, message):
    with pytest.raises(InvalidInputError, match=f"prompt 1: .*{message}"):
        plain.generate(["fine", prompt])


def test_what_cannot_work_with_embeddings_says_so(make_llm, plain, target):
    with pytest.raises(InvalidInputError, match="prompt_logprobs needs token ids"):
        plain.generate({"prompt_embeds": ROWS}, SamplingParams(prompt_logprobs=1))

    class TokensOnly(CPUWorker):
        capabilities = Capabilities()

    with pytest.raises(InvalidInputError, match="does not take prompt_embeds"):
        make_llm(TokensOnly(WorkerConfig(target))).generate({"prompt_embeds": ROWS})
