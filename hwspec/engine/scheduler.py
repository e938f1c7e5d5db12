"""Choosing each step's work."""

from __future__ import annotations

from collections.abc import Iterator

from hwspec.engine.blocks import BlockPool
from hwspec.engine.drafting.budget import DraftPlan
from hwspec.engine.drafting.policy import length_policy
from hwspec.engine.prefixes import PrefixCache
from hwspec.engine.sequence import Sequence
from hwspec.engine.snapshots import Snapshots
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
        self._follows_target = info.proposer_traits.follows_target
        self.snapshots = Snapshots(info, prefix_caching)
        self._prefixes = PrefixCache(info, self.pool, self.snapshots, prefix_caching)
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
            self.snapshots.release_swapped(sequence)
            return
        self._running.remove(sequence)
        self.snapshots.release(sequence, distrust=distrust)
        if sequence.in_flight:
            self.leaving.add(sequence)
        else:
            self._vacate(sequence)

    def schedule(self) -> tuple[Step, list[Sequence]] | None:
        """The next step and the sequence of each of its work items; or None if one has to be collected first."""
        preemptions = self.num_preemptions
        self.snapshots.order_saves()
        if (swap_out := self._make_room()) is None:
            return None
        admit, swap_in = self._admit() if self.num_preemptions == preemptions else ([], [])
        if not (work := self._share_budget()):
            return None
        release, self._released = self._released, []
        changes = tuple(release), tuple(swap_out), tuple(swap_in), tuple(admit)
        return Step(*changes, tuple(work.values()), recurrent_copies=self.snapshots.take_copies()), list(work)

    def drop(self, sequence: Sequence) -> None:
        """Record a collected step of a sequence that has been removed since."""
        sequence.in_flight.popleft()
        if not sequence.in_flight:
            self.leaving.remove(sequence)
            self._vacate(sequence)

    def advance(self, sequence: Sequence, num_accepted: int, num_draft_computed: int) -> None:
        """Record a collected step. Only now, and only for tokens that were kept, do blocks enter the prefix cache."""
        known_end = sequence.num_computed + sequence.in_flight.popleft().num_tokens
        sequence.len_bound = len(sequence) + sum(map(self._most_new_tokens, sequence.in_flight))
        # A stop may have cut the accepted tokens short.
        num_computed = min(known_end + num_accepted, len(sequence))
        num_draft_computed = min(num_draft_computed, num_computed)
        self._prefixes.share_full_blocks(sequence, num_computed, num_draft_computed)
        sequence.num_computed, sequence.num_draft_computed = num_computed, num_draft_computed
        self.snapshots.advance(sequence, known_end)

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
        needed = self._blocks_for(sequence.num_computed)
        if 0 < needed <= self.host_pool.num_free and self.snapshots.swap_out(sequence):
            sequence.host_blocks = self.host_pool.take(needed) or []
        swap_out = list(zip(sequence.blocks, sequence.host_blocks, strict=False))
        if not swap_out:
            sequence.num_computed = sequence.num_draft_computed = 0
        self.snapshots.release(sequence)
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
            sequence.host_blocks = []
            assert sequence.slot is not None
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
        """Give a waiting sequence a slot, and blocks for all of its tokens, so that a long prompt never stalls."""
        if (hit := self._prefixes.find(sequence, self._running)) is None:
            return False
        blocks = self.pool.take(self._blocks_for(len(sequence)) - len(hit.blocks), hit.blocks)
        if blocks is None:
            return False
        sequence.slot, sequence.blocks = self._free_slots.pop(), blocks
        if hit.blocks:
            sequence.num_computed, sequence.num_draft_computed = len(hit.blocks) * self._block_size, hit.draft_tokens
        self.snapshots.start(sequence, hit.snapshot, hit.fork)
        if self._follows_target:
            # The proposer needs the hidden state of the last token that has KV, so the target computes it again.
            sequence.num_draft_computed = sequence.num_computed
            sequence.num_computed = max(sequence.num_computed - 1, 0)
        if hit.blocks:
            self.num_prefix_hit_tokens += sequence.num_computed
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        return True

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
            nodes = min(plan.depths.get(sequence, 0), room // plan.topk) * plan.topk if room >= plan.least_room else 0
            free = tuple(min(length, room) for length in plan.free.get(sequence, ()))
            prices = plan.node_prices[sequence][:room] if nodes else ()
            widest = max((nodes, len(prices), *free))
            self._reserve(sequence, sequence.len_bound + max(widest, plan.least_room if nodes else 0))
            work[sequence] = self._launch(sequence, 1, plan, nodes, free if any(free) else (), prices)
            budget -= widest
        for sequence in sorted(prefilling, key=self._is_short, reverse=True):
            if count := self.snapshots.chunk_length(sequence, budget):
                plan.add_prefill(sequence, count)
                work[sequence] = self._launch(sequence, count, plan)
                budget -= count
        return work

    def _launch(
        self,
        sequence: Sequence,
        num_tokens: int,
        plan: DraftPlan,
        nodes: int = 0,
        free: tuple[int, ...] = (),
        node_prices: tuple[float, ...] = (),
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
            node_prices=node_prices,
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
