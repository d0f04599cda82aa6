"""What a design must reach, the limits on it, and what a stack costs."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import lcm
from typing import NamedTuple


class Level(NamedTuple):
    """One convolution, or the one or two of a residual block. The last of them has the stride."""

    kernel: int
    stride: int = 1
    dilation: int = 1


class Cost(NamedTuple):
    layers: int
    params: int
    macs: int
    """Per `Brief.block` input positions."""

    def is_within(self, other: "Cost") -> bool:
        return self.layers <= other.layers and self.params <= other.params and self.macs <= other.macs


FREE = Cost(0, 0, 0)


@dataclass(frozen=True)
class Brief:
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
    """Convolutions without dilation at the start."""
    residual: int = 0
    """Convolutions per residual block; 0 for a plain chain."""
    rate: Fraction | None = None

    @property
    def convolutions(self) -> int:
        """Per level."""
        return self.residual or 1

    @cached_property
    def block(self) -> int:
        """Input positions that give a whole number of outputs at every jump."""
        jumps = {1}
        while more := {jump * s for jump in jumps for s in self.strides if jump * s <= self.max_jump} - jumps:
            jumps |= more
        return int(lcm(*jumps) ** self.axes)

    def growth(self, level: Level, jump: int) -> int:
        return self.convolutions * (level.kernel - 1) * level.dilation * jump

    def cost_after(self, cost: Cost, level: Level, jump: int) -> Cost:
        weights = self.channels**2 * level.kernel**self.axes
        outputs = (self.convolutions - 1) * self.block // jump**self.axes + self.block // (
            jump * level.stride
        ) ** self.axes
        params = self.convolutions * (weights + self.channels)
        return Cost(cost.layers + self.convolutions, cost.params + params, cost.macs + weights * outputs)
