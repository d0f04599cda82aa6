"""The search for stacks that reach a target.

A level opens no holes as long as the distance between its taps is at most the receptive field before it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from rfcli.network import ceil_div
from rfcli.tools.design.brief import FREE, Brief, Cost, Level

_MOST_STACKS = 250
_SLACKS = (1, 1.03, 1.2, 2, 1000)
T = TypeVar("T")


class Stack(NamedTuple):
    levels: tuple[Level, ...] = ()
    cost: Cost = FREE
    rf: int = 1
    jump: int = 1

    def then(self, level: Level, brief: Brief) -> "Stack":
        """Returns this stack with one more level."""
        cost, rf = brief.cost_after(self.cost, level, self.jump), self.rf + brief.growth(level, self.jump)
        return Stack((*self.levels, level), cost, rf, self.jump * level.stride)


class Front:
    """The Pareto front of the finished stacks, by depth, parameters and multiply-adds."""

    def __init__(self) -> None:
        self.stacks: list[Stack] = []

    def beats(self, cost: Cost) -> bool:
        return any(stack.cost.is_within(cost) for stack in reversed(self.stacks))

    def add(self, new: Stack) -> None:
        if not self.beats(new.cost):
            self.stacks = [*(stack for stack in self.stacks if not new.cost.is_within(stack.cost)), new]


def choices(brief: Brief, cost: Cost, jump: int) -> Iterator[Level]:
    """Yields each kernel and stride that the limits allow for the next level."""
    if cost.layers + brief.convolutions <= brief.max_layers:
        strides = sorted(stride for stride in {1, *brief.strides} if jump * stride <= brief.max_jump)
        yield from (Level(kernel, stride) for kernel in brief.kernels for stride in strides)


def thinned(keep: Callable[[float], list[T]], most: int) -> list[T]:
    """Keeps about `most` items. `keep` gets the factor within which multiply-adds count as equal, 1 at first."""
    for slack in _SLACKS:
        if len(kept := keep(slack)) <= most:
            break
    return kept


def reaching_stacks(brief: Brief) -> list[Stack]:
    """Finds the cheapest stacks that reach the target. Each level takes the largest useful dilation without holes."""
    front, stacks = Front(), [Stack()]
    while stacks:
        unfinished = []
        for stack in stacks:
            widest = 1 if stack.cost.layers < brief.plain else stack.rf // stack.jump
            for level in choices(brief, stack.cost, stack.jump):
                # The field must also be wide enough for the stride to skip no inputs.
                enough = ceil_div(
                    max(brief.target, stack.jump * level.stride) - stack.rf, brief.growth(level, stack.jump)
                )
                grown = stack.then(Level(level.kernel, level.stride, max(1, min(enough, widest))), brief)
                if grown.rf >= grown.jump:
                    front.add(grown) if grown.rf >= brief.target else unfinished.append(grown)
        unfinished.sort(key=lambda stack: (stack.cost.params, -stack.rf, stack.cost.macs))
        unfinished = [stack for stack in _unbeaten(unfinished, 1) if not front.beats(stack.cost)]
        stacks = thinned(partial(_unbeaten, unfinished), _MOST_STACKS)
    return front.stacks


def _unbeaten(by_params: list[Stack], slack: float) -> list[Stack]:
    """For each jump, keeps the stacks that no other beats on cost and width, and the one with the fewest MACs."""
    kept: dict[int, list[Stack]] = {}
    fewest_macs: dict[int, Stack] = {}
    for stack in by_params:
        cheaper, most = kept.setdefault(stack.jump, []), stack.cost.macs * slack
        fewest_macs[stack.jump] = min(fewest_macs.get(stack.jump, stack), stack, key=lambda one: one.cost.macs)
        if not any(other.rf >= stack.rf and other.cost.macs <= most for other in reversed(cheaper)):
            cheaper.append(stack)
    chosen = {id(stack) for group in (*kept.values(), fewest_macs.values()) for stack in group}
    return [stack for stack in by_params if id(stack) in chosen]
