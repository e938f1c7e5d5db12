"""Choosing each step's work."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from hwspec.engine.blocks import BlockPool
from hwspec.engine.drafting.budget import DraftPlan
from hwspec.engine.drafting.policy import length_policy
from hwspec.engine.sequence import Sequence
from hwspec.engine.waiting import WaitingQueue
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import Admit, Step, Work

SHORT_SHARE = 8  # Short prompts that fit together in this part of a step's tokens overtake long ones.


class Scheduler:
    """Continuous batching. Sequences start in the order of `WaitingQueue`.

    Every decoding sequence gets its token in every step. Drafts and prompt chunks share the rest of the budget. When
    blocks run out, the newest sequence gives way: it is swapped out if there is room, and otherwise recomputed later.

    A step can be scheduled while others are in flight. Nothing moves under them: freeing and preempting wait.
    """

    def __init__(self, info: WorkerInfo, num_blocks: int, num_host_blocks: int, prefix_caching: bool) -> None:
        self.pool, self.host_pool = BlockPool(num_blocks), BlockPool(num_host_blocks)
        self.num_preemptions = self.num_prefix_hit_tokens = 0
        self._info, self._block_size, self._prefix_caching = info, info.block_size, prefix_caching
        self._follows_target, self._lookahead = info.proposer_traits.follows_target, info.proposer_traits.lookahead
        self._short_tokens = info.max_num_batched_tokens // SHORT_SHARE
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # oldest first
        self._free_slots = list(reversed(range(info.max_num_seqs)))
        self._released: list[int] = []
        self.policy = length_policy(info)
        self.leaving: set[Sequence] = set()  # removed, but with a step still in flight

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence, *, distrust: bool = False) -> None:
        """Take out a sequence that ended or was aborted. With `distrust`, its blocks leave the prefix cache too."""
        for block in sequence.blocks if distrust else ():
            self.pool.forget(block)
        if sequence.slot is None:
            self._waiting.remove(sequence)
            self.host_pool.free(sequence.host_blocks)
            return
        self._running.remove(sequence)
        if sequence.in_flight:
            self.leaving.add(sequence)
        else:
            self._vacate(sequence)

    def schedule(self) -> tuple[Step, list[Sequence]] | None:
        """The next step and the sequence of each of its work items; or None if one has to be collected first."""
        preemptions = self.num_preemptions
        if (swap_out := self._make_room()) is None:
            return None
        admit, swap_in = self._admit() if self.num_preemptions == preemptions else ([], [])
        if not (work := self._share_budget()):
            return None
        release, self._released = self._released, []
        return Step(tuple(release), tuple(swap_out), tuple(swap_in), tuple(admit), tuple(work.values())), list(work)

    def drop(self, sequence: Sequence) -> None:
        """Record a collected step of a sequence that has been removed since."""
        sequence.in_flight.popleft()
        if not sequence.in_flight:
            self.leaving.remove(sequence)
            self._vacate(sequence)

    def advance(self, sequence: Sequence, num_accepted: int, num_draft_computed: int) -> None:
        """Record a collected step. Only now, and only for tokens that were kept, do blocks enter the prefix cache."""
        num_computed = sequence.num_computed + sequence.in_flight.popleft().num_tokens + num_accepted
        sequence.len_bound = len(sequence) + sum(map(self._most_new_tokens, sequence.in_flight))
        # A stop may have cut the accepted tokens short.
        num_computed = min(num_computed, len(sequence))
        num_draft_computed = min(num_draft_computed, num_computed)
        if self._prefix_caching:
            self._share_full_blocks(sequence, num_computed, num_draft_computed)
        sequence.num_computed, sequence.num_draft_computed = num_computed, num_draft_computed

    def _share_full_blocks(self, sequence: Sequence, num_computed: int, num_draft_computed: int) -> None:
        """Put the blocks that fill up as the sequence advances to these counts into the prefix cache."""
        size = self._block_size
        num_final = min(num_computed, len(sequence) - self._lookahead)
        for index in range(sequence.num_computed // size, num_final // size):
            self.pool.remember(sequence.blocks[index], self._hash(sequence, index))
        self.pool.has_draft_kv.update(sequence.blocks[sequence.num_draft_computed // size : num_draft_computed // size])

    def _make_room(self) -> list[tuple[int, int]] | None:
        """Give each running sequence blocks for its known tokens, preempting the newest as needed."""
        swap_out: list[tuple[int, int]] = []
        for sequence in list(self._running):
            while sequence.slot is not None and not self._reserve(sequence, sequence.len_bound):
                if self.leaving or any(other.in_flight for other in self._running):
                    return None
                if not self._reclaim():
                    swap_out += self._preempt(self._running.pop())
        return swap_out

    def _reclaim(self) -> bool:
        """Free the blocks that were reserved for drafts and not used, and say whether there were any."""
        num_free = self.pool.num_free
        for sequence in self._running:
            needed = self._blocks_for(len(sequence))
            self.pool.free(sequence.blocks[needed:])
            del sequence.blocks[needed:]
            sequence.num_sent_blocks = min(sequence.num_sent_blocks, needed)
        return self.pool.num_free > num_free

    def _preempt(self, sequence: Sequence) -> list[tuple[int, int]]:
        self.num_preemptions += 1
        sequence.host_blocks = self.host_pool.take(self._blocks_for(sequence.num_computed)) or []
        swap_out = list(zip(sequence.blocks, sequence.host_blocks, strict=False))
        if not swap_out:
            sequence.num_computed = sequence.num_draft_computed = 0
        self._vacate(sequence)
        self._waiting.put_back(sequence)
        return swap_out

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._released.append(sequence.slot)
        self._free_slots.append(sequence.slot)
        self.pool.free(sequence.blocks)
        sequence.slot, sequence.blocks, sequence.num_sent_blocks = None, [], 0

    def _admit(self) -> tuple[list[Admit], list[tuple[int, int]]]:
        """Start waiting sequences while this step has tokens to give them."""
        admits: list[Admit] = []
        swap_in: list[tuple[int, int]] = []
        for sequence in self._candidates():
            if not self._free_slots or not self._place(sequence):
                break
            swap_in += zip(sequence.host_blocks, sequence.blocks, strict=False)
            self.host_pool.free(sequence.host_blocks)
            self._waiting.start(sequence)
            sequence.slot, sequence.host_blocks = self._free_slots.pop(), []
            self._running.append(sequence)
            admits.append(
                Admit(
                    slot=sequence.slot,
                    sequence_id=sequence.id,
                    token_ids=tuple(sequence.token_ids),
                    num_prompt_tokens=sequence.num_prompt_tokens,
                    params=sequence.params,
                    seed=sequence.seed,
                    num_computed=sequence.num_computed,
                    num_draft_computed=sequence.num_draft_computed,
                    embeds=sequence.embeds,
                    request_id=sequence.request_id,
                )
            )
        return admits, swap_in

    def _candidates(self) -> Iterator[Sequence]:
        """The waiting sequences to start, in order. Each must have started before the next is asked for."""
        backlog = sum(sequence.num_uncomputed for sequence in self._running)
        while self._waiting and backlog < self._info.max_num_batched_tokens:
            yield (sequence := self._waiting.first())
            backlog += sequence.num_uncomputed
        if not self._waiting:
            return
        # The step is full. But a short prompt would wait for many steps behind long ones, and delays them little.
        prefilling = [sequence for sequence in self._running if sequence.num_uncomputed > 1]
        room = self._short_tokens - sum(sequence.num_uncomputed for sequence in prefilling if self._is_short(sequence))
        for sequence in self._waiting.firsts():
            if len(sequence) <= room:
                room -= len(sequence)
                yield sequence

    def _is_short(self, sequence: Sequence) -> bool:
        return len(sequence) <= self._short_tokens

    def _place(self, sequence: Sequence) -> bool:
        """Find blocks for all of a waiting sequence's tokens, so that a long prompt never stalls halfway."""
        size, cached = self._block_size, []
        if self._prefix_caching and not (sequence.host_blocks or sequence.needs_prompt_logprobs):
            shareable = (len(sequence) - 1) // size  # the last token is always computed, for its logits
            cached = self.pool.find(self._hash(sequence, index) for index in range(shareable))
            if len(cached) < shareable and self._is_on_its_way(sequence, len(cached)):
                return False
        blocks = self.pool.take(self._blocks_for(len(sequence)) - len(cached), cached)
        if blocks is None:
            return False
        sequence.blocks = blocks
        if cached:
            sequence.num_computed = len(cached) * size
            sequence.num_draft_computed = len(list(takewhile(self.pool.has_draft_kv.__contains__, cached))) * size
        if self._follows_target:
            # The proposer needs the hidden state of the last token that has KV, so the target computes it again.
            sequence.num_draft_computed = sequence.num_computed
            sequence.num_computed = max(sequence.num_computed - 1, 0)
        if cached:
            self.num_prefix_hit_tokens += sequence.num_computed
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        return True

    def _is_on_its_way(self, sequence: Sequence, index: int) -> bool:
        """Whether a running prompt is about to compute the same block, as the first of `n` choices does."""
        end = (index + 1) * self._block_size
        return any(
            other.num_computed < end <= len(other) - self._lookahead
            and self._hash(other, index) == self._hash(sequence, index)
            for other in self._running
        )

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_hash(index, self._block_size, self._lookahead)

    def _share_budget(self) -> dict[Sequence, Work]:
        # One that may have reached its end in flight sits the step out.
        ready = [sequence for sequence in self._running if sequence.len_bound < sequence.max_len]
        decoding = [sequence for sequence in ready if sequence.num_uncomputed == 1]
        prefilling = [sequence for sequence in ready if sequence.num_uncomputed > 1]
        budget = self._info.max_num_batched_tokens - len(decoding)
        kept_for_prompts = min(sum(sequence.num_uncomputed for sequence in prefilling), -(-budget // 2))
        plan = DraftPlan(self._info, self.policy, len(self._running))
        plan.add_decoding(decoding, budget - kept_for_prompts)

        work = {}
        for sequence in decoding:
            # A draft takes only the blocks that are free: it is never worth a preemption.
            room = (len(sequence.blocks) + self.pool.num_free) * self._block_size - sequence.len_bound
            nodes = min(plan.depths.get(sequence, 0), room // plan.topk) * plan.topk
            free = tuple(min(length, room) for length in plan.free.get(sequence, ()))
            widest = max((nodes, *free))
            self._reserve(sequence, sequence.len_bound + widest)
            work[sequence] = self._launch(sequence, 1, plan, nodes, free if any(free) else ())
            budget -= widest
        for sequence in sorted(prefilling, key=self._is_short, reverse=True):
            if count := min(sequence.num_uncomputed, budget):
                plan.add_prefill(sequence, count)
                work[sequence] = self._launch(sequence, count, plan)
                budget -= count
        return work

    def _launch(
        self, sequence: Sequence, num_tokens: int, plan: DraftPlan, nodes: int = 0, free: tuple[int, ...] = ()
    ) -> Work:
        assert sequence.slot is not None
        work = Work(
            slot=sequence.slot,
            num_tokens=num_tokens,
            max_context=sequence.len_bound - sequence.num_uncomputed + num_tokens,
            samples=num_tokens == sequence.num_uncomputed,
            new_blocks=tuple(sequence.blocks[sequence.num_sent_blocks :]),
            first_new_block=sequence.num_sent_blocks,
            num_draft_inputs=plan.inputs.get(sequence, 0),
            max_draft=nodes,
            max_free=free,
            min_confidence=plan.min_confidence,
            prompt_logprobs=sequence.needs_prompt_logprobs,
            # Such a proposer cannot catch up later, and a cached block may come to serve a request that drafts.
            draft_follows=self._follows_target and (sequence.params.speculative or self._prefix_caching),
        )
        sequence.num_sent_blocks = len(sequence.blocks)
        sequence.in_flight.append(work)
        sequence.len_bound += self._most_new_tokens(work)
        return work

    def _most_new_tokens(self, work: Work) -> int:
        topk = self._info.speculation.topk if self._info.speculation else 1
        return work.samples + max(work.max_draft // topk, work.max_free_draft)

    def _reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        missing = self._blocks_for(num_tokens) - len(sequence.blocks)
        blocks = self.pool.take(missing) if missing > 0 else []
        sequence.blocks += blocks or ()
        return blocks is not None

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
