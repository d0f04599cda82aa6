"""Decides how far each layer of a stream lags, and how many steps of its inputs it keeps.

The plan asks this about the layers of a network, and a generated stream about its operators.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol


class Pattern(Protocol):
    """Which input positions each output reads, on an axis without ends. Every `LocalStep` is one."""

    @property
    def cycle(self) -> tuple[int, int]: ...

    def sources(self, n: int) -> Sequence[int]: ...


class Link(NamedTuple):
    reader: int
    source: int
    pattern: Pattern


def outputs_at_start(links: Sequence[Link], ends: Collection[int], most: Mapping[int, int]) -> dict[int, int]:
    """Returns how many outputs each layer has made before the first hop. A layer that lags has a negative count.

    `links` come in the order of their readers. `most` has an upper limit for each layer that reads no other, and may
    have one for any layer.

    >>> from rfcli.network import Window
    >>> outputs_at_start([Link(1, 0, Window(kernel=5, before=2))], ends=[1], most={0: 0})
    {0: 0, 1: -2}
    """
    made = dict(most)
    for link in links:
        ready = min(_first_readers(link.pattern, made[link.source], newest=True), default=0)
        made[link.reader] = min(ready, made.get(link.reader, ready))
    return _no_earlier_than_needed(made, links, ends)


def _no_earlier_than_needed(made: dict[int, int], links: Sequence[Link], ends: Collection[int]) -> dict[int, int]:
    """Places a shifted signal's delay at the layer that shifts it. A window's padding stays with the window."""
    wanted = dict.fromkeys(ends, 0)

    def needed(layer: int) -> int:
        return min(made[layer], max(0, wanted.get(layer, 0)))

    for link in reversed(links):
        read = link.pattern.sources(needed(link.reader))
        is_pointwise = link.pattern.cycle == (1, 1) and len(read) == 1
        wanted[link.source] = max(read[0] if is_pointwise else made[link.source], wanted.get(link.source, 0))
    return {layer: needed(layer) for layer in made}


def first_clear_of(pattern: Pattern, position: int) -> int:
    """Returns the first output from which on no output reads anything before `position`."""
    return max(_first_readers(pattern, position, newest=False), default=0) - pattern.cycle[0] + 1


def _first_readers(pattern: Pattern, position: int, *, newest: bool) -> list[int]:
    """Returns, for each phase, the first output whose newest or oldest source is `position` or a later one."""
    period, advance = pattern.cycle
    each = ((n, sources) for n in range(period) if (sources := pattern.sources(n)))
    ends = ((n, max(read[0], read[-1]) if newest else min(read[0], read[-1])) for n, read in each)
    return [n - (end - position) // advance * period for n, end in ends]


def steps_kept(pattern: Pattern, outputs: Iterable[int], available: int) -> int:
    """Returns how many of a source's first `available` steps must be kept, counted from the newest, for `outputs`."""
    oldest = (min(read[0], read[-1]) for read in map(pattern.sources, outputs) if read)
    return available - min([available, *oldest])
