"""The search for an exact width. A wider field can overshoot, so every width reachable at a cost is kept.

Later levels widen the field by multiples of the jump, so only widths with the target's remainder can reach the
target. These widths are counted in whole jumps, and that count is also the largest dilation that opens no holes.
"""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from math import gcd
from operator import or_

import numpy as np
from numpy.typing import NDArray

from rfcli.tools.design.brief import FREE, Brief, Cost, Level
from rfcli.tools.design.search import Front, Stack, choices, thinned

MAX_EXACT_TARGET = 1 << 21
_MOST_CELLS = 1 << 19
"""The limit on the total size of the `widths` arrays of all stages at one depth."""
_FEWEST_STAGES = 40
Widths = NDArray[np.bool_]


@dataclass(eq=False)
class _Stage:
    """All partial stacks with one cost and jump: the widths that they reach, and their predecessors in `ways`."""

    cost: Cost
    jump: int
    widths: Widths
    ways: list[tuple["_Stage", Level]] = field(default_factory=list)

    @cached_property
    def bits(self) -> int:
        return int.from_bytes(np.packbits(self.widths, bitorder="little").tobytes(), "little")


def exact_stacks(brief: Brief) -> list[Stack]:
    front = Front()
    if (brief.target - 1) % gcd(*(brief.growth(Level(kernel), 1) for kernel in brief.kernels)):
        return []
    stages = [_Stage(FREE, 1, np.array([False, True]))]
    while stages:
        moves = [
            (stage, level, brief.cost_after(stage.cost, level, stage.jump))
            for stage in stages
            for level in choices(brief, stage.cost, stage.jump)
            if stage.jump * level.stride <= brief.target
        ]
        for stage, level, cost in moves:
            if not front.beats(cost) and (stack := _stack_to(brief, stage, level, brief.target // stage.jump)):
                front.add(stack)
        later: dict[tuple[Cost, int], _Stage] = {}
        grown = lru_cache(1)(partial(_grown, brief))
        for stage, level, cost in moves:
            jump = stage.jump * level.stride
            if not _can_pay_off(brief, front, cost, jump):
                continue
            widths = grown(stage, level.kernel)[brief.target // stage.jump % level.stride :: level.stride].copy()
            widths[:1] = False  # A field narrower than its jump would skip inputs.
            if widths.any():
                merged = later.setdefault((cost, jump), _Stage(cost, jump, widths))
                shorter, merged.widths = sorted((merged.widths, widths), key=len)
                merged.widths[: len(shorter)] |= shorter
                merged.ways.append((stage, level))
        most = max(_FEWEST_STAGES, _MOST_CELLS // brief.target)
        by_params = sorted(later.values(), key=lambda one: (one.cost.params, -one.bits.bit_length(), one.cost.macs))
        stages = thinned(partial(_with_new_widths, by_params), most)
        # Every level can double the field, so a much deeper stack only wastes layers.
        if (
            front.stacks
            and stages
            and stages[0].cost.layers >= brief.plain + brief.convolutions * brief.target.bit_length()
        ):
            break
    return front.stacks


def _can_pay_off(brief: Brief, front: Front, cost: Cost, jump: int) -> bool:
    """Whether a stack of this cost could still join the front after the cheapest level at the largest jump."""
    cheapest = brief.cost_after(cost, Level(min(brief.kernels)), jump)
    share = (brief.max_jump // jump) ** brief.axes
    return not front.beats(cheapest._replace(macs=cost.macs + (cheapest.macs - cost.macs) // share))


def _with_new_widths(by_params: list[_Stage], slack: float) -> list[_Stage]:
    """Keeps the stages that reach a width which no cheaper one of that jump does; with slack, only a larger one."""
    kept: dict[int, list[_Stage]] = {}
    for stage in by_params:
        same_jump, most = kept.setdefault(stage.jump, []), stage.cost.macs * slack
        cheaper = (other.bits for other in reversed(same_jump) if other.cost.macs <= most)
        if slack == 1:
            adds_widths = bool(stage.bits & ~reduce(or_, cheaper, 0))
        else:
            adds_widths = all(bits.bit_length() < stage.bits.bit_length() for bits in cheaper)
        same_jump += [stage] * adds_widths
    return [stage for same_jump in kept.values() for stage in same_jump]


def _grown(brief: Brief, stage: _Stage, kernel: int) -> Widths:
    """Returns the widths that one more level can reach, each from the widest old one a multiple of `growth` below."""
    growth, goal, old = brief.growth(Level(kernel), 1), brief.target // stage.jump, np.flatnonzero(stage.widths)
    furthest = np.minimum(old + growth * (1 if stage.cost.layers < brief.plain else old), goal - 1)
    size = int(furthest[-1]) + 1
    limits = np.zeros((size // growth + 2) * growth, np.int32)
    limits[old + growth] = furthest
    limits = np.maximum.accumulate(limits.reshape(-1, growth), 0).ravel()[:size]
    return limits >= np.arange(size, dtype=np.int32)


def _stack_to(brief: Brief, stage: _Stage, level: Level, width: int) -> Stack | None:
    """Finds a stack of this stage plus `level` that has exactly this width, counted in the stage's jumps."""
    growth = brief.growth(level, 1)
    below = stage.widths[width % growth : max(0, width - growth + 1) : growth]
    if not below.any():
        return None
    before = width % growth + (len(below) - 1 - int(below[::-1].argmax())) * growth
    if (dilation := (width - before) // growth) > (1 if stage.cost.layers < brief.plain else before):
        return None
    starts = (
        _stack_to(brief, earlier, last, before * last.stride + brief.target // earlier.jump % last.stride)
        for earlier, last in stage.ways
    )
    start = next(filter(None, starts)) if stage.ways else Stack()
    return start.then(level._replace(dilation=dilation), brief)
