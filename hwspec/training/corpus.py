"""The training texts with the target's hidden states, kept on disk and read a few at a time."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hwspec.training.folder import Folder, open_tensors
from hwspec.training.model import Pack
from hwspec.training.target import Target

FILE_BYTES = 128 * 2**20
PACK_ANSWER_TOKENS, PACK_TOKENS = 512, 2048  # a pack ends with the text that reaches either limit


@dataclass(frozen=True)
class Text:
    """A prompt and at least one token of its answer, on the host."""

    token_ids: Tensor  # [N] int64
    states: Tensor  # [N, (1 + layers) * H] bfloat16, as the target's `forward` returns them
    prompt_len: int


@dataclass(frozen=True)
class _Stored:
    file: Path
    rows: slice
    prompt_len: int


class Corpus:
    """The training texts. However many there are, memory holds only an index and the texts of one unsaved file."""

    def __init__(self, folder: Folder, target: Target) -> None:
        self._folder, self._target = folder, target
        self._stored: list[_Stored] = []
        self._unsaved: list[Text] = []
        self._next_file = 0
        self.size_bytes = 0
        self.token_counts = torch.zeros(target.spec.vocab_size, dtype=torch.int64)  # in the saved answers
        for file in sorted(folder.training.glob(f"text-{'[0-9]' * 8}.safetensors")):
            self._index(file)
            self.size_bytes += file.stat().st_size

    def __len__(self) -> int:
        return len(self._stored) + len(self._unsaved)

    @property
    def num_answer_tokens(self) -> int:
        return int(self.token_counts.sum()) + sum(len(text.token_ids) - text.prompt_len for text in self._unsaved)

    def add(self, text: Text) -> None:
        self._unsaved.append(text)
        self.size_bytes += text.states.nbytes + text.token_ids.nbytes
        if sum(text.states.nbytes for text in self._unsaved) >= FILE_BYTES:
            self.save()

    def save(self) -> None:
        if not (texts := self._unsaved):
            return
        file = self._folder.training / f"text-{self._next_file:08}.safetensors"
        tensors = {
            "token_ids": torch.cat([text.token_ids for text in texts]),
            "states": torch.cat([text.states for text in texts]),
            "lengths": torch.tensor([len(text.token_ids) for text in texts]),
            "prompt_lengths": torch.tensor([text.prompt_len for text in texts]),
        }
        self._folder.write_tensors(file, tensors)
        self._unsaved = []
        self._index(file)

    def packs(self, seed: str) -> Iterator[Pack]:
        """Every saved text once, in a random order."""
        texts: list[Text] = []
        for stored in random.Random(seed).sample(self._stored, len(self._stored)):
            with open_tensors(stored.file) as file:
                token_ids, states = (file.get_slice(name)[stored.rows] for name in ("token_ids", "states"))
            texts.append(Text(token_ids, states, stored.prompt_len))
            total = sum(len(text.token_ids) for text in texts)
            if total >= PACK_TOKENS or total - sum(text.prompt_len for text in texts) >= PACK_ANSWER_TOKENS:
                yield pack(texts, self._target)
                texts = []
        if texts:
            yield pack(texts, self._target)

    def _index(self, path: Path) -> None:
        with open_tensors(path) as file:
            token_ids, lengths, prompts = map(file.get_tensor, ("token_ids", "lengths", "prompt_lengths"))
        for end, length, prompt_len in zip(lengths.cumsum(0).tolist(), lengths.tolist(), prompts.tolist(), strict=True):
            self._stored.append(_Stored(path, slice(end - length, end), prompt_len))
            answer = token_ids[end - length + prompt_len : end]
            self.token_counts.index_add_(0, answer, torch.ones_like(answer))
        self._next_file = int(path.stem.removeprefix("text-")) + 1


def pack(texts: Sequence[Text], target: Target) -> Pack:
    """Lay texts end to end, on the device that trains."""
    device, hidden = target.device, target.spec.hidden_size
    token_ids = torch.cat([text.token_ids for text in texts]).to(device)
    states = torch.cat([text.states for text in texts]).to(device).float()
    written = torch.cat([torch.arange(len(text.token_ids)) >= text.prompt_len for text in texts]).to(device)
    # As with `prefill_token_shift`, a text's first token has no entry in the EAGLE head's KV cache, since no hidden
    # state precedes it. With KV sharing it has the target's entry.
    first = int(target.shared_layer is None)
    entries = torch.cat([torch.arange(len(text.token_ids)) >= first for text in texts]).nonzero()[:, 0].to(device)
    return Pack(
        token_ids=token_ids[entries],
        embeddings=target.embedding[token_ids[entries]].float(),
        states=states[entries - 1, hidden : 4 * hidden],
        finals=states[entries, :hidden],
        written=written[entries],
        shared_kv=None if target.shared_layer is None else target.shared_kv(states[:, 4 * hidden :]),
    )
