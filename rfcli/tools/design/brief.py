"""What a design must reach, the limits on it, and what a stack costs."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil, floor, lcm
from typing import NamedTuple, Self

from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.errors import RfcliError
from rfcli.units import Length


class Level(NamedTuple):
    """One convolution, or a residual block of one or two. The last convolution has the stride."""

    kernel: int
    stride: int = 1
    dilation: int = 1


class Cost(NamedTuple):
    layers: int
    params: int
    macs: int
    """The multiply-adds per `Brief.block` input positions."""

    def is_within(self, other: "Cost") -> bool:
        """Whether this cost is no higher than `other` in any measure."""
        return self.layers <= other.layers and self.params <= other.params and self.macs <= other.macs


FREE = Cost(0, 0, 0)


@dataclass(frozen=True)
class Brief:
    """The receptive field that a design must reach, and the limits on the stack."""

    target: int
    kernels: tuple[int, ...]
    axes: int = 1
    exact: bool = False
    max_layers: int = 64
    max_jump: int = 1
    strides: tuple[int, ...] = (2,)
    lookahead: int = 0
    channels: int = 32
    plain: int = 0
    """The number of convolutions without dilation at the start."""
    residual: int = 0
    """Convolutions per residual block; 0 for a plain chain."""
    rate: Fraction | None = None

    def aimed_at(
        self, target: Length | None, object_size: Length | None, ahead: Length | None, axes: int | None
    ) -> Self:
        """Sets the goal from what the user asked for, and the defaults that follow from it."""
        goal = target or object_size
        if goal is None or (object_size and (target or self.exact)):
            raise RfcliError("give either --target, with --exact if you like, or --object")
        if self.rate is None and any(length and length.in_seconds for length in (goal, ahead)):
            raise RfcliError("a duration needs a sample rate; give --rate")
        axes = axes or (2 if object_size and not self.rate else 1)
        if axes > 1 and (self.rate or ahead):
            raise RfcliError("--rate and --max-lookahead need a time axis, so --axes 1")
        width = ceil(ceil(goal.positions(self.rate)) / (EFFECTIVE_SHARE if object_size else 1))
        kernels, lookahead = self.kernels or (2, 3, 5, 7)[axes - 1 :], floor(ahead.positions(self.rate)) if ahead else 0
        return replace(self, target=width, kernels=kernels, axes=axes, lookahead=lookahead)

    @property
    def convolutions(self) -> int:
        """The number of convolutions in each level."""
        return self.residual or 1

    @cached_property
    def block(self) -> int:
        """The number of input positions that gives a whole number of outputs at every possible jump."""
        jumps = {1}
        while more := {jump * s for jump in jumps for s in self.strides if jump * s <= self.max_jump} - jumps:
            jumps |= more
        return int(lcm(*jumps) ** self.axes)

    def growth(self, level: Level, jump: int) -> int:
        """Returns how much a level widens the receptive field at this jump."""
        return self.convolutions * (level.kernel - 1) * level.dilation * jump

    def cost_after(self, cost: Cost, level: Level, jump: int) -> Cost:
        weights = self.channels**2 * level.kernel**self.axes
        outputs = (self.convolutions - 1) * self.block // jump**self.axes + self.block // (
            jump * level.stride
        ) ** self.axes
        params = self.convolutions * (weights + self.channels)
        return Cost(cost.layers + self.convolutions, cost.params + params, cost.macs + weights * outputs)
