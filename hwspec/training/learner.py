"""One step of training, and the state that a checkpoint keeps of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwspec.errors import InvalidInputError
from hwspec.training.corpus import Corpus
from hwspec.training.folder import Folder, open_tensors
from hwspec.training.model import Pack, Unrolled
from hwspec.training.optimizer import RotatedAdam
from hwspec.training.start import SCALES, first_weights
from hwspec.training.target import Target

DEPTH = 3
PEAK_RATE = 0.01  # the peak learning rate is this divided by the square root of the hidden size
WARM_UP_STEPS, DECAY_SHARE, WEIGHT_DECAY = 10, 0.8, 0.1
STATE_LOSS = 8.0
CANDIDATE_DRAWS, UNSEEN_SHARE = 6000, 0.05


class Learner:
    """The EAGLE head's weights and their optimizer, taken from the folder's checkpoint if it has one."""

    def __init__(self, folder: Folder, corpus: Corpus, target: Target, seed: int, go_on: Callable[[], bool]) -> None:
        """Without a checkpoint, the first weights are fitted to the corpus for as long as `go_on` returns True."""
        self._folder, self._corpus, self._target, self._seed = folder, corpus, target, seed
        self.num_steps, self.num_tokens = folder.saved_counts()
        self._saved_steps = self.num_steps
        moments = None
        if folder.checkpoint.exists():
            with open_tensors(folder.checkpoint) as file:
                self.weights, moments = (self._read(file, prefix) for prefix in ("weights.", "optimizer."))
        else:
            self.weights = first_weights(corpus.packs(f"{seed} start"), target.spec, seed, go_on)
        self.spec = replace(target.head_shape, intermediate_size=self.weights["down"].shape[1])
        self._trained = {name: weight.requires_grad_() for name, weight in self.weights.items() if name not in SCALES}
        self._optimizer = RotatedAdam(self._trained, moments)
        self._packs = self._epochs()
        counts = corpus.token_counts
        frequencies = (1 - UNSEEN_SHARE) * counts / counts.sum() + UNSEEN_SHARE / len(counts)
        self._draw_probs = (CANDIDATE_DRAWS * frequencies).clamp(max=1).to(target.device)

    def step(self, done: float) -> float:
        """Learn from one pack, when the share `done` of the training time has gone. Returns first-token agreement."""
        pack = next(self._packs)
        self.num_steps += 1
        self.num_tokens += int(pack.written.sum())
        loss, agreement = self._loss(pack)
        if not loss.isfinite():
            raise InvalidInputError(f"the loss is not a number at step {self.num_steps}; the last checkpoint is kept")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0)
        schedule = min(self.num_steps / WARM_UP_STEPS, 1, (1 - done) / DECAY_SHARE)
        self._optimizer.step(self.num_steps, schedule * PEAK_RATE * self.spec.hidden_size**-0.5, WEIGHT_DECAY)
        return agreement

    def save(self) -> None:
        # The initial least-squares fit alone is not saved: it may have been cut short, and the next run can make it
        # again.
        if self.num_steps == self._saved_steps:
            return
        tensors = {"steps": torch.tensor(self.num_steps), "tokens": torch.tensor(self.num_tokens)}
        tensors |= {f"weights.{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"optimizer.{name}": moment for name, moment in self._optimizer.state.items()}
        self._folder.write_tensors(self._folder.checkpoint, tensors)
        self._saved_steps = self.num_steps

    def _loss(self, pack: Pack) -> tuple[Tensor, float]:
        """Cross-entropy against the target's distribution, plus the distance to its final hidden state, per depth.

        A row goes deeper only while its draft would have been accepted, since every draft token after a rejected one is
        discarded.
        """
        token_ids, offsets = self._candidates(pack)
        lm_head = self._target.lm_head[token_ids].float()
        wanted = torch.addmm(offsets, pack.finals[pack.written], lm_head.T).softmax(dim=1)
        row_of = pack.written.cumsum(0) - 1
        following = pack.token_ids.roll(-1).where(functional.pad(pack.written[1:], (0, 1)), -1)
        drafts, keep, losses, hits = Unrolled(self.weights, self.spec, pack), None, [], []
        for _ in range(DEPTH):
            state = drafts.step(keep)
            logits = state @ lm_head.T
            distance = ((state - pack.finals[drafts.entries]) / self.weights["final_scale"]).square().mean(1).sum()
            entropy = functional.cross_entropy(logits + offsets, wanted[row_of[drafts.entries]], reduction="sum")
            losses.append(entropy + STATE_LOSS * distance)
            keep = token_ids[logits.argmax(dim=1)] == following[drafts.entries]
            hits.append(int(keep.sum()))
            if not hits[-1]:
                break
        return torch.stack(losses).sum() / len(wanted), hits[0] / len(wanted)

    def _candidates(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """A sampled softmax: the pack's tokens and others drawn by frequency, with offsets that undo that bias."""
        generator = torch.Generator().manual_seed(self.num_steps)
        drawn = torch.rand(len(self._draw_probs), generator=generator).to(self._draw_probs.device) < self._draw_probs
        drawn[pack.token_ids[pack.written]] = True
        return drawn.nonzero()[:, 0], -self._draw_probs[drawn].log()

    def _epochs(self) -> Iterator[Pack]:
        for number in itertools.count(self.num_steps):  # so that a resumed run does not repeat the order
            yield from self._corpus.packs(f"{self._seed} {number}")

    def _read(self, file: Any, prefix: str) -> dict[str, Tensor]:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
        return {name.removeprefix(prefix): file.get_tensor(name).to(self._target.device, copy=True) for name in names}
