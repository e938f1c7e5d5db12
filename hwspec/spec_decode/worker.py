"""The worker that adds speculation to any other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

from hwspec.config import MAX_MODEL_DEPTH, MAX_NODES, SpeculationConfig, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.ops.group import Group
from hwspec.options import refusal, refuse_unknown
from hwspec.spec_decode.acceptance import ACCEPTANCES
from hwspec.spec_decode.alignment import Alignment, align_head
from hwspec.spec_decode.pairing import adopt_limits, compare_tokenizers, draft_ranks, implied_draft
from hwspec.spec_decode.proposers.building import UserProposer, is_proposer, list_proposers, name_of, start_proposer
from hwspec.spec_decode.proposers.lineup import Lineup
from hwspec.workers.base import BaseWorker
from hwspec.workers.info import SpeculationInfo, WorkerInfo, deepest_draft
from hwspec.workers.messages import Step, StepResult
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.role import Role, assign_role, role_of
from hwspec.workers.step.runner import StepRunner

_WITHOUT_MODEL = ("ngram", "suffix", "free")  # methods


class SpecDecodeWorker(BaseWorker):
    """Wraps a target on any backend with a source of drafts. To an executor it is one more worker.

    >>> worker = SpecDecodeWorker.create(CPUWorker(WorkerConfig(target)), CPUWorker(WorkerConfig(draft)))
    >>> llm = LLM.from_executor(LocalExecutor(worker))
    """

    def __init__(
        self, target: ModelWorker, draft: ModelWorker | UserProposer | None, config: SpeculationConfig
    ) -> None:
        """Use `create`, which checks its arguments."""
        self._target = target
        self._draft = draft if isinstance(draft, ModelWorker) else None
        self._proposer_options = list_proposers(config.proposer)
        if not isinstance(draft, ModelWorker | None):
            self._proposer_options.append(draft)
        self._proposers: list[UserProposer] = []  # started on rank 0
        self._config = config
        self._acceptance = ACCEPTANCES[config.acceptance]
        self._is_paired = False
        self._alignment: Alignment | None = None  # known once paired, if the draft reads hidden states
        self._proposing_ranks = 1
        self._runner: StepRunner | None = None

    @property
    def workers(self) -> list[ModelWorker]:
        """The target, then the draft model if this rank holds one."""
        return [self._target] if self._draft is None else [self._target, self._draft]

    @classmethod
    def create(cls, target: ModelWorker, draft: ModelWorker | UserProposer | None = None, **options: Any) -> Self:
        """Pair `target` with a draft worker or a proposer object, or with neither if `options` name the source.

        `options` are the keys of `speculative_config` that do not build a draft. The workers must not be started yet,
        and a draft worker's block size and batch limits become the target's.
        """
        refuse_unknown(options, SpeculationConfig.names(), "SpecDecodeWorker.create")
        config = SpeculationConfig(**options)
        if not isinstance(target, ModelWorker):
            raise refusal("the target", "a ModelWorker", target)
        if draft is None:
            draft = implied_draft(target, config)
        if isinstance(draft, type):
            raise InvalidInputError(f"the draft must be an object, not the class {draft.__name__}; build one first")
        if not (isinstance(draft, ModelWorker | None) or is_proposer(draft)):
            raise refusal("the draft", "a ModelWorker or an object with a propose(token_ids, k) method", draft)
        if draft is target:
            raise InvalidInputError("the draft and the target must be two workers, since each has its own cache")
        if config.method in ("ngram", "free") and draft is not None:
            raise InvalidInputError(f"method={config.method!r} takes no draft model")
        if config.method not in _WITHOUT_MODEL and draft is None and not list_proposers(config.proposer):
            needs = "needs a draft model (model=, or --speculative-model)"
            raise InvalidInputError(
                f"method={config.method!r} {needs} of that kind"
                if config.method
                else f"speculation {needs} or method='ngram' or 'mtp', or a proposer"
            )
        if config.method not in (None, *_WITHOUT_MODEL) and not isinstance(draft, ModelWorker):
            raise InvalidInputError(f"method={config.method!r} needs a model; leave method out for a proposer")
        if config.level_size > 1:
            _check_trees(target, draft, config)
        return cls(target, draft, config)

    def proposing_ranks(self, size: int) -> int:
        """How many of `size` ranks would run the proposer: all of them, or rank 0 alone."""
        self._pair()
        asked = self._config.draft_tensor_parallel_size
        if self._alignment and self._alignment.shared_layers:
            if asked not in (None, size):
                raise InvalidInputError(f"a head that shares KV needs the target's draft_tensor_parallel_size, {size}")
            asked = size
        return draft_ranks(self._draft, self._target, size, asked) if self._draft else 1

    def read_configs(self) -> list[WorkerConfig]:
        self._pair()
        return [config for worker in self.workers for config in worker.read_configs()]

    def init_device(self, group: Group | None = None) -> None:
        group = group or Group()
        self._pair()
        self._target.init_device(group)
        if self._lineup().adds_leaves:  # This depends on where the slots are, which only the device tells.
            role = role_of(self._target)
            assign_role(self._target, replace(role, tree_columns=max(role.max_draft, MAX_NODES)))
        self._proposing_ranks = self.proposing_ranks(group.size)
        if group.rank >= self._proposing_ranks:
            self._draft = None
        if self._draft:
            self._draft.init_device(group if self._proposing_ranks > 1 else group.alone())
            adopt_limits(self._draft, self._target.describe())
        if self._alignment:
            self._alignment.check_workers(self._draft, self._target)

    def load_model(self) -> None:
        if self._target.group.rank == 0:
            self._proposers = [start_proposer(option, self._target.describe()) for option in self._proposer_options]
        if self._draft and not self._alignment and self._target.group.rank == 0:
            compare_tokenizers(self._draft.describe(), self._target.describe())
        for worker in reversed(self.workers):  # the draft first, so that its faults show before the long load
            worker.load_model()

    def describe(self) -> WorkerInfo:
        self._pair()
        head, target, config = self._alignment, self._target.describe(), self._config
        lineup = self._lineup()
        draft = self._draft.describe() if self._draft else None
        speculation = SpeculationInfo(
            method=head.spec.method if head else "draft_model" if draft else config.method or "host",
            num_speculative_tokens=config.length,
            topk=config.level_size,
            acceptance=config.acceptance,
            disable_by_batch_size=config.disable_by_batch_size,
            draft=draft,
            looks_up=lineup.looks_up,
            prefill_token_shift=head.shifted if head and not head.block_rows else None,
            kv_sharing_mapping=head.shared_layers or None if head else None,
            proposers=tuple(map(name_of, self._proposer_options)),
            traits=lineup.traits(),
            learns_suffixes=config.learns_suffixes,
        )
        capabilities = target.capabilities
        if draft:  # the draft's rounding cannot change the output, and it may do without a prompt's embeddings
            capabilities &= replace(draft.capabilities, batch_invariant=True, prompt_embeds=True)
        return replace(
            target,
            speculation=speculation,
            capabilities=capabilities,
            block_bytes=self.get_cache_block_size_bytes(),
            num_snapshots=max(target.num_snapshots, draft.num_snapshots if draft else 0),
            recurrent_bytes=target.recurrent_bytes + (draft.recurrent_bytes if draft else 0),
        )

    def get_cache_block_size_bytes(self) -> int:
        self._pair()
        return sum(worker.get_cache_block_size_bytes() for worker in self.workers)

    def determine_num_available_blocks(self) -> tuple[int, int]:
        target, draft = self._target, self._draft
        gpu, cpu = target.determine_num_available_blocks()
        if draft is None:
            return gpu, cpu
        draft_gpu, draft_cpu = draft.determine_num_available_blocks()
        both = self.get_cache_block_size_bytes()
        if self._shares_memory():
            probs = 4 * target.max_num_batched_tokens * target.spec.vocab_size * self._acceptance.needs_probs
            reserved = draft.step_bytes() + probs + self.describe().recurrent_bytes
            gpu = min(gpu, max(target.cache_budget(reserved=reserved), 0) // both)
        return min(gpu, draft_gpu), min(cpu * target.get_cache_block_size_bytes() // both, draft_cpu)

    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        target, draft = self._target, self._draft
        length = self.describe().fitting_model_len(num_gpu_blocks)
        if draft:
            draft_bytes = num_gpu_blocks * draft.get_cache_block_size_bytes() + draft.describe().recurrent_bytes
            target.check_cache(num_gpu_blocks, num_cpu_blocks, draft_bytes * self._shares_memory())
            draft.config = replace(draft.config, max_model_len=min(draft.max_model_len, length))
        for worker in self.workers:
            worker.initialize_cache(num_gpu_blocks, num_cpu_blocks)
        self._runner = StepRunner(target, self._lineup().source(self._proposing_ranks), self._acceptance.rule, draft)

    def submit(self, step: Step) -> None:
        self._ready_runner().submit(step)

    def collect(self) -> StepResult:
        return self._ready_runner().collect()

    def shutdown(self) -> None:
        self._runner, self._proposers = None, []
        for worker in self.workers:
            worker.shutdown()

    def _pair(self) -> None:
        """Give both workers their roles.

        Those depend on whether the draft reads hidden states, which only its files tell. So this waits for the first
        method that needs them.
        """
        if self._is_paired:
            return
        target, draft, config = self._target, self._draft, self._config
        self._alignment = align_head(draft, target, config)
        head = self._alignment.spec if self._alignment else None
        auto_depth = self._alignment.auto_depth if self._alignment else MAX_MODEL_DEPTH
        if config.num_speculative_tokens is None and isinstance(config.length, int):  # The default must fit.
            config = self._config = replace(config, num_speculative_tokens=min(config.length, auto_depth))
        depth = config.length if isinstance(config.length, int) else auto_depth
        tree_columns = config.level_size * depth if config.level_size > 1 else target.tree_columns
        state_layers = head.state_layers if head else target.state_layers
        longest = deepest_draft(config.length, depth)
        assign_role(target, Role(state_layers=state_layers, tree_columns=tree_columns, max_draft=longest))
        if draft:
            assign_role(draft, Role(is_draft=True, tree_columns=tree_columns, head=head, max_draft=depth))
        for worker in self.workers:
            if config.level_size > 1 and worker.spec.recurrence:
                raise InvalidInputError(
                    f"{worker.config.model!r} has recurrent layers, which do not support trees, so topk must be 1"
                )
        self._is_paired = True

    def _shares_memory(self) -> bool:
        pool = self._target.memory_pool
        return self._draft is not None and pool is not None and pool == self._draft.memory_pool

    def _lineup(self) -> Lineup:
        num_proposers = len(self._proposer_options)
        return Lineup(self._config, self._target, self._draft, self._alignment, num_proposers, self._proposers)

    def _ready_runner(self) -> StepRunner:
        if self._runner is None:
            raise RuntimeError("there is no cache: call initialize_cache() first, and nothing after shutdown()")
        return self._runner


def _check_trees(target: ModelWorker, draft: ModelWorker | UserProposer | None, config: SpeculationConfig) -> None:
    if not isinstance(draft, ModelWorker):
        raise InvalidInputError("topk above 1 needs a draft model; other proposers give one chain")
    if list_proposers(config.proposer):
        raise InvalidInputError("a proposer gives chains, so it cannot be stacked before trees; leave topk at 1")
    for worker in (target, draft):
        if not worker.capabilities.trees:
            raise InvalidInputError(f"{type(worker).__name__} does not support trees, so topk must be 1")
