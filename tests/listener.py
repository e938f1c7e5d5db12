"""A proposer that keeps a record of what it hears. Ray's ranks import it, so it keeps clear of transformers."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from hwspec import Proposer, SamplingParams


@dataclass
class Life:
    prompt: list
    params: SamplingParams
    output: list = field(default_factory=list)
    asked: list = field(default_factory=list)  # the `token_ids` of each `DraftRequest`
    reason: str | None = None


class Listener(Proposer):
    """Drafts with `guess(token_ids, k)`. Calls out of order go to `faults`, since an exception is swallowed."""

    def __init__(self, guess=lambda token_ids, k: []):
        self.guess, self.lives, self.batch_sizes, self.faults, self.info = guess, {}, [], [], None

    def start(self, info):
        self.info = info

    def admitted(self, sequence_id, prompt_token_ids, params):
        if sequence_id in self.lives:
            self.faults.append(f"{sequence_id} was admitted twice")
        self.lives[sequence_id] = Life(prompt_token_ids, params)

    def propose(self, requests):
        self.batch_sizes.append(len(requests))
        for request in requests:
            self._open(request.sequence_id, "propose").asked.append(list(request.token_ids))
        return [self.guess(request.token_ids, request.max_tokens) for request in requests]

    def kept(self, sequence_id, token_ids):
        self._open(sequence_id, "kept").output += token_ids

    def finished(self, sequence_id, reason):
        self._open(sequence_id, "finished").reason = reason

    def _open(self, sequence_id, call):
        if sequence_id not in self.lives or self.lives[sequence_id].reason:
            self.faults.append(f"{call} for {sequence_id}, which is not running")
        return self.lives[sequence_id]

    def ended(self):
        """(prompt, output, reason) for each sequence, in the order of admission."""
        assert self.faults == []
        return [(life.prompt, life.output, life.reason) for life in self.lives.values()]


def lives_of(outputs):
    """What `Listener.ended` should give for these `RequestOutput`s."""
    return [(each.prompt_token_ids, one.token_ids, one.finish_reason) for each in outputs for one in each.outputs]


class Remembering(Listener):
    """Proposes the rest of an earlier answer to the same prompt. It notes each process that builds it in a file."""

    def __init__(self):
        super().__init__(self.recall)

    def start(self, info):
        with Path(info.config.model, "proposers.jsonl").open("a") as log:
            print(json.dumps(os.getpid()), file=log)

    def recall(self, token_ids, k):
        texts = [life.prompt + life.output for life in self.lives.values() if life.reason]
        return next((text[len(token_ids) :] for text in texts if text[: len(token_ids)] == token_ids), [])
