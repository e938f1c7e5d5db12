"""Sampling, and whole steps without speculation."""

from __future__ import annotations

import torch

from hwspec.ops.base import Ops
from hwspec.ops.noise import choice_seed, gumbel
from hwspec.testing.check import check
from hwspec.testing.faults import require
from hwspec.testing.generation import expect_tokens, generate_plain, make_job, mixed_jobs
from hwspec.testing.rig import Rig
from hwspec.workers.messages import Admit, Step, Work

_VOCAB_SIZES = (7, 300, 20_011)  # below, near and well above any kernel's tile


@check(fix="Ops.sample must use the noise that hwspec/ops/noise.py defines, and treat ties and NaN as Ops does.")
def sampling_noise(rig: Rig) -> None:
    worker = rig.target.worker
    generator = torch.Generator().manual_seed(0)
    seeds = torch.tensor([0, -1, 2**63 - 1, -(2**63), *(rig.rng.getrandbits(63) for _ in range(12))])
    positions = torch.randint(200_000, seeds.shape, generator=generator)
    noisy = torch.arange(len(seeds)) % 4 != 3

    def sample(*inputs: torch.Tensor | None) -> torch.Tensor:
        moved = (None if tensor is None else tensor.to(worker.state_device, copy=True) for tensor in inputs)
        return worker.sampling_ops.sample(*moved).cpu()  # type: ignore[arg-type]

    for size in _VOCAB_SIZES:
        scores = torch.randn(len(seeds), size, generator=generator)
        scores[::2, ::3] = -torch.inf
        perturbed = scores + gumbel(seeds, positions, size) * noisy[:, None]
        tokens = sample(scores, noisy, seeds, positions)
        lost = perturbed.amax(dim=1) - perturbed.gather(1, tokens[:, None].clamp(0, size - 1))[:, 0]
        require(lost.max() < 1e-4, f"sample chose {tokens.tolist()}, not {perturbed.argmax(dim=1).tolist()}")

        odd = torch.zeros(4, size)
        odd[0, [2, -1]], odd[1, -1], odd[2, 1], odd[3] = 1, torch.nan, torch.inf, -torch.inf
        found = sample(odd, None, seeds[:4], positions[:4]).tolist()
        require(found == [2, -1, -1, -1], f"rows with a tie, NaN, +inf and only -inf gave {found}, not [2, -1, -1, -1]")


@check(fix="Ops.cutoff must apply top-k first, and then top-p to what is left.")
def top_k_and_top_p(rig: Rig) -> None:
    worker, reference = rig.target.worker, Ops(torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(0)
    for size in _VOCAB_SIZES:
        scores = 3 * torch.randn(6, size, generator=generator)
        scores[::2, ::3] = -torch.inf
        top_k, top_p = torch.tensor([1, 3, size, size, 5, size]), torch.tensor([1, 1, 0.9, 1e-6, 0.6, 1])
        cutoff = worker.sampling_ops.cutoff(*(x.to(worker.state_device, copy=True) for x in (scores, top_k, top_p)))
        kept = (scores >= cutoff.cpu()[:, None]).sum(dim=1)
        fewest, most = (
            (scores >= reference.cutoff(scores, top_k, torch.where(top_p < 1, top_p * factor, 1))[:, None]).sum(dim=1)
            for factor in (0.9999, 1.0001)
        )
        require(((fewest <= kept) & (kept <= most)).all(), f"cutoff kept {kept.tolist()} tokens, not {most.tolist()}")


@check(fix="If the checks above pass, look at upload, download, and state that forward keeps between calls.")
def plain_decoding(rig: Rig) -> None:
    generate_plain(rig.target, mixed_jobs(rig.target))


@check(fix="upload and download must not reuse a buffer that a step in flight still needs.")
def steps_in_flight(rig: Rig) -> None:
    probe, num_steps = rig.target, 6
    texts = probe.texts(min(2, probe.max_texts))
    jobs = [make_job(probe, probe.tokens(13 - 9 * slot), num_steps, sampled=slot == 1) for slot in range(len(texts))]
    admits, prompts = [], []
    for slot, (job, text) in enumerate(zip(jobs, texts, strict=True)):
        length, seed = len(job.prompt), choice_seed(job.params.seed or 0, 0)
        admits.append(Admit(slot, slot, tuple(job.prompt), length, job.params, seed))
        prompts.append(Work(slot, length, length, samples=True, new_blocks=tuple(text.blocks)))
    steps = [Step(admit=tuple(admits), work=tuple(prompts))]
    for done in range(1, num_steps):
        steps.append(Step(work=tuple(Work(work.slot, 1, work.max_context + done, samples=True) for work in prompts)))
    steps.append(Step(release=tuple(work.slot for work in prompts)))

    for step in steps:
        probe.worker.submit(step)
    results = [result for _ in steps for result in probe.worker.collect().results]
    for slot, job in enumerate(jobs):
        output = [token for result in results if result.sequence_id == slot for token in result.token_ids]
        expect_tokens(probe, job, output, "steps submitted before the first was collected went wrong")
