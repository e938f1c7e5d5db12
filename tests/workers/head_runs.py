"""Generating with an EAGLE head on a backend, beside the same run on the default ops."""

from functools import cache

import torch

from hwspec import LLM, LocalExecutor, SamplingParams, SpecDecodeWorker, WorkerConfig
from hwspec.testing.heads import HostWorker
from tests import tiny

CASES = [
    ("eagle", {}),
    ("eagle", {"prefill_token_shift": False, "topk": 2}),
    ("eagle", {"kv_sharing_mapping": {0: 1}}),
    ("eagle3", {"prefill_token_shift": False}),
    ("eagle3", {"topk": 2}),
    ("eagle3", {"kv_sharing_mapping": {0: 1}, "topk": 2}),
]
LIMITS = {"max_model_len": 40, "max_num_seqs": 3, "max_num_batched_tokens": 24, "skip_tokenizer_init": True}
PARAMS = [SamplingParams(temperature=seed % 2 / 2, seed=seed, max_tokens=12, ignore_eos=True) for seed in range(3)]


def with_embeds(length):
    """A prompt in which two tokens of three, the last one among them, give way to embeddings."""
    embeds = torch.randn(length, 64, generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length).flip(0) % 3 < 2
    return tiny.prompt(length) | {"prompt_embeds": embeds, "embeds_mask": mask}


PROMPTS = [tiny.prompt(1), tiny.prompt(28), with_embeds(26)]  # two cross a chunk's edge, and one ends at the limit


def pair(backend, target, head, options, **settings):
    workers = [backend(WorkerConfig(model, **LIMITS | settings)) for model in (target, head)]
    return SpecDecodeWorker.create(*workers, num_speculative_tokens=3, **options)


def generate(executor, head_worker=None):
    """The tokens, how many were accepted at each position, and all of the head's logits."""
    seen = []
    with LLM.from_executor(executor, enable_prefix_caching=False, async_scheduling=False) as llm:
        if head_worker:
            logits = head_worker.logits
            head_worker.logits = lambda hidden: seen.append(logits(hidden)) or seen[-1].clone()
        outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs], llm.stats().num_accepted_tokens_per_pos, seen


@cache
def plain(target):
    return generate(LocalExecutor(HostWorker(WorkerConfig(target, **LIMITS))))[0]


def assert_as_on_the_host(executor, worker, options):
    """Equal output cannot show a misplaced state, so the head's logits must be equal too. `executor` holds `worker`."""
    target, head = (part.config.model for part in worker.workers)
    on_host = pair(HostWorker, target, head, options)
    tokens, accepted, logits = generate(executor, worker.workers[1])
    _, expected_accepted, expected_logits = generate(LocalExecutor(on_host), on_host.workers[1])
    assert tokens == plain(target)
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0, check_device=False)
    assert accepted == expected_accepted
    assert accepted[1] > 0
