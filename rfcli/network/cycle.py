"""Periodic sequences, with a value for each output of an infinite axis, stored as one period."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import gcd, lcm
from typing import Generic, Protocol, TypeVar

from rfcli.network.steps import LocalStep

MAX_PHASES = 1 << 17
_SHORT_KERNEL = 16


class TooManyPhases(Exception):
    """Raised when a period would have more than MAX_PHASES outputs."""

    def __init__(self) -> None:
        super().__init__(f"its outputs repeat only after more than {MAX_PHASES:,} phases")


class Shiftable(Protocol):
    def __add__(self: "T", distance: int, /) -> "T": ...


T = TypeVar("T", bound=Shiftable)
Combine = Callable[[Sequence[T]], T]


@dataclass(frozen=True)
class Cycle(Generic[T]):
    """A periodic sequence: output n + len(phases) has the value of output n, shifted by `advance` input positions.

    Here the value is the newest sample that an output reads, first at the input, then after a pool of 2:

    >>> from rfcli.network.steps import Window
    >>> pooled = Cycle((0,), advance=1).through(Window(kernel=2, stride=2), max)
    >>> [pooled.at(n) for n in range(3)], int(pooled.jump)
    ([1, 3, 5], 2)
    """

    phases: tuple[T | None, ...]
    advance: int

    @property
    def jump(self) -> Fraction:
        """The average distance between neighbouring outputs, in input positions."""
        return Fraction(self.advance, len(self.phases))

    def at(self, n: int) -> T | None:
        """Returns the value of output n; None if that output reads nothing."""
        periods, phase = divmod(n, len(self.phases))
        value = self.phases[phase]
        return value + periods * self.advance if periods and value is not None else value

    def through(self, step: LocalStep, combine: Combine[T]) -> "Cycle[T]":
        """Returns the cycle after `step`, in which each output combines the values of its sources."""
        count, advance = compose((len(self.phases), self.advance), step.cycle)
        phases: list[T | None] = []
        previous_sources: Sequence[int] = ()
        for sources in map(step.sources, range(count)):
            # Within a chunk, each output's sources extend those of the previous output, so reuse its result.
            if len(previous_sources) > _SHORT_KERNEL and sources[: len(previous_sources)] == previous_sources:
                phases.append(_combined((phases[-1], *map(self.at, sources[len(previous_sources) :])), combine))
            else:
                phases.append(self._over(sources, combine))
            previous_sources = sources
        return Cycle(tuple(phases), advance)

    def _over(self, sources: Sequence[int], combine: Combine[T]) -> T | None:
        if not isinstance(sources, range) or len(sources) <= max(_SHORT_KERNEL, len(self.phases)):
            return _combined(map(self.at, sources), combine)
        # A long kernel reads each phase many times, at equal distances, so combine those by doubling.
        tap_period = len(self.phases) // gcd(len(self.phases), sources.step)
        distance = tap_period * sources.step // len(self.phases) * self.advance
        runs = ((self.at(sources[first]), len(sources[first::tap_period])) for first in range(tap_period))
        return _combined(
            (_repeated(value, count, distance, combine) for value, count in runs if value is not None), combine
        )


def compose(first: tuple[int, int], then: tuple[int, int]) -> tuple[int, int]:
    """Returns the period, as (outputs, inputs), of two periodic maps applied one after the other."""
    shared = gcd(first[0], then[1])
    return _checked_phase_count(first[0] // shared * then[0]), then[1] // shared * first[1]


def common_period(counts: Iterable[int]) -> int:
    """Returns the least common multiple of the periods, or raises TooManyPhases."""
    return _checked_phase_count(lcm(*counts))


def value_at(components: Iterable[Cycle[T]], n: int, combine: Combine[T]) -> T | None:
    """Combines the values that the cycles have at output n; None if none has a value."""
    return _combined((component.at(n) for component in components), combine)


def merged_components(components: Iterable[Cycle[T]], combine: Combine[T]) -> tuple[Cycle[T], ...]:
    """Merges cycles into one per jump.

    Jumps differ only after resizing to a size that is no multiple of the old one. Such periodic components
    drift apart along the axis, so their union has no period and they have to stay separate.
    """
    by_jump: dict[Fraction, list[Cycle[T]]] = {}
    for component in components:
        if any(phase is not None for phase in component.phases):
            by_jump.setdefault(component.jump, []).append(component)
    merged = []
    for jump, same_jump in by_jump.items():
        if len(same_jump) == 1:
            merged += same_jump
            continue
        count = common_period(len(component.phases) for component in same_jump)
        merged.append(Cycle(tuple(value_at(same_jump, n, combine) for n in range(count)), int(count * jump)))
    return tuple(merged)


def _combined(values: Iterable[T | None], combine: Combine[T]) -> T | None:
    present = [value for value in values if value is not None]
    return combine(present) if present else None


def _repeated(value: T, count: int, distance: int, combine: Combine[T]) -> T:
    """Combines `count` shifted copies of a value, by doubling. The halves may overlap, which does no harm."""
    if count == 1:
        return value
    half = _repeated(value, (count + 1) // 2, distance, combine)
    return combine([half, half + count // 2 * distance])


def _checked_phase_count(count: int) -> int:
    if count > MAX_PHASES:
        raise TooManyPhases
    return count
