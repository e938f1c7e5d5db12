"""How one matrix is quantized, in the same terms for every method."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hwspec.ops.packed import Packing

_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 128


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """weight = scale * (number - zero), with one scale and one zero for each group of a few outputs and inputs."""

    bits: int
    is_float: bool = False  # the numbers are small floats, and not integers
    group_outputs: int | None = 1  # None for all
    group_inputs: int | None = None  # None for all
    symmetric: bool = True  # every zero is the middle of the numbers' range
    reordered: bool = False  # a tensor names each input's group, since they were quantized in order of importance
    exponent_scales: bool = False  # a scale may be stored as a byte x, which stands for 2 ** (x - 127)

    @property
    def middle(self) -> int:
        """The symmetric zero. Integers are unsigned here."""
        return 0 if self.is_float else 2 ** (self.bits - 1)

    def group(self, outputs: int, inputs: int) -> tuple[int, int]:
        """A group's outputs and inputs, in a matrix of this shape."""
        return min(self.group_outputs or outputs, outputs), min(self.group_inputs or inputs, inputs)

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of the scales. The last group in each direction may be short."""
        group_outputs, group_inputs = self.group(outputs, inputs)
        return -(-outputs // group_outputs), -(-inputs // group_inputs)

    def packing(self, inputs: int) -> Packing | None:
        """How a matrix with this many inputs is read, or None if it is expanded.

        A large group becomes several blocks with equal scales, so that tensor parallelism can cut between them.
        """
        group_inputs = self.group(1, inputs)[1]
        block = math.gcd(group_inputs, inputs)
        if block > _LARGEST_BLOCK:
            block = math.gcd(block, _LARGEST_BLOCK)
        if self.is_float or self.bits != 4 or block % _SMALLEST_BLOCK:
            return None
        return Packing.four_bit(block, self.reordered and group_inputs < inputs)
