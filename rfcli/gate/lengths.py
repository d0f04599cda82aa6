"""Chooses the input lengths at which a model is run, besides the one that was given."""

from math import lcm

from rfcli.analysis import Analysis, Field
from rfcli.network import INPUT, aligned, ceil_div

FEWEST_STEPS = 8
"""A layer with fewer positions than this shows too little of its pattern."""
_BRIEF = 256
"""The length of a short run. It is long enough for several periods of the usual strides and chunks."""
_MANY_CALLS = 10_000


def _time_fields(analysis: Analysis) -> list[Field]:
    assert analysis.timing is not None
    ends = [*(output.layer for output in analysis.network.outputs), *(end.layer for end in analysis.reported)]
    return [field for index in analysis.network.feeding(ends) if (field := analysis.timing.fields[index]).length_fn]


def hop_of(analysis: Analysis) -> int:
    """Returns the hop: the change of input length after which every stride and block leaves the same remainder."""
    fields = _time_fields(analysis)
    # A fractional jump may come from a resize to a given size, whose period is the whole input.
    whole = [field for field in fields if field.jump and field.jump.denominator == 1 and not field.drifts]
    periods = [cycle.advance for field in whole for cycle in (field.length_fn, *field.components) if cycle]
    return lcm(
        *periods,
        *(given.rate.denominator for given in analysis.network.inputs),
        *(length_fn.advance for layer in analysis.network.layers for length_fn in layer.measured_length_fns.values()),
    )


def _length(analysis: Analysis) -> int:
    return _time_fields(analysis)[INPUT].size or 0


def with_room(analysis: Analysis, least: int = 0) -> int:
    """Returns the shortest length from `least` up with enough positions per layer and the same remainder of a hop."""
    return aligned(max(least, shortest_with(analysis, FEWEST_STEPS)), _length(analysis), hop_of(analysis))


def shortest_with(analysis: Analysis, positions: int) -> int:
    """Returns the shortest input length that leaves every layer at least `positions` positions."""
    return max(field.length_fn.needs(positions) for field in _time_fields(analysis) if field.length_fn)


def brief_length(analysis: Analysis, calls: int) -> int:
    """Picks a short length for the many runs that need not be as long as the given input.

    `calls` counts the operator calls in one run. A large number means a loop over time, where each step is costly.
    """
    affordable = _length(analysis) * _MANY_CALLS // calls if calls > _MANY_CALLS else _BRIEF
    brief = min(_BRIEF, max(2 * FEWEST_STEPS, affordable))
    ahead = max((analysis.local_lookahead(end.layer) or 0) for end in analysis.reported)
    return min(_length(analysis), with_room(analysis, max(brief, 4 * ahead, 4 * hop_of(analysis))))


def worst_lengths(analysis: Analysis, base: int, chunk: int) -> list[int]:
    """Returns multiples of `chunk` near `base` that leave the smallest, the largest and no remainder of a hop."""
    hop, length = hop_of(analysis), _length(analysis)
    coarsest = max(
        (field.length_fn for field in _time_fields(analysis) if field.length_fn), key=lambda length_fn: length_fn.jump
    )
    gain, whole = coarsest.needs(1), int(coarsest.eaten)
    span = max(hop, 2 * chunk if hop == 1 else min(hop, 8) * chunk if chunk > 1 else 0)
    # Shorter inputs first, since many models have a longest one.
    start = base - span if base >= 4 * span else base + 1
    near = range(ceil_div(start, chunk) * chunk, start + span, chunk)
    remainders = ((whole + 1, 1), (whole - 1, -1), (gain, 1), (gain - 1, -1), (whole, 1))
    lengths = [
        min(near, key=lambda candidate: ((candidate - wanted) * direction % hop, -candidate))
        for wanted, direction in remainders
    ]
    lengths = [candidate for candidate in lengths if hop == 1 or base != length or (candidate - length) % hop]
    return [candidate for candidate in dict.fromkeys([*lengths, (base // chunk + 1) * chunk]) if candidate != length]
