"""Leaves at given prices, since the automatic length's own follow the clock."""

from dataclasses import dataclass, field

from hwspec.engine.drafting.policy import Lengths

DEPTH, FREE_NODES = 3, (0.0,) * 8


@dataclass
class Priced:
    """A length policy that drafts chains of DEPTH, and keeps each step's results."""

    prices: tuple[float, ...]
    lookup: tuple[int, ...] = ()  # the length for each free source
    steps: list = field(default_factory=list)

    def choose(self, limits, free_limits, batch_size):
        free = {sequence: tuple(min(each, limit) for each in self.lookup) for sequence, limit in free_limits.items()}
        return Lengths({sequence: min(DEPTH, limit) for sequence, limit in limits.items()}, free, 0.0, self.prices)

    def wants_prompt(self, sequence, batch_size):
        return True

    def observe(self, sequences, work, result, waited):
        self.steps.append(result.results)

    @property
    def results(self):
        return [result for step in self.steps for result in step]

    @property
    def accepted_leaves(self):
        return sum(result.accepted_leaves for result in self.results)


def priced(llm, prices=FREE_NODES, **options):
    """Give an LLM that adds leaves such a policy, and return that."""
    assert llm.describe().speculation.traits.adds_leaves
    llm._loop._engine._scheduler.policy = policy = Priced(prices, **options)
    return policy
