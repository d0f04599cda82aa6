"""The recurrence: a layer's field on one axis, from the fields of the layers that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from math import ceil
from typing import Any

from rfcli.analysis.taps import Taps, union, unread_residues
from rfcli.network import SAME, Layer, LengthFunction, LocalStep, Network, Reach, Step, Window, slowest
from rfcli.network.cycle import Combine, Cycle, T, TooManyPhases, common_period, merged_components, value_at

_MOST_REMEMBERED_POSITIONS = 8192
_remembered: Callable[..., Cycle[Any]] = lru_cache(32)(Cycle.through)
MAX_STORED_BITS = 1 << 30
"""The memory limit for the tap sets with holes, summed over all layers on one axis."""


class _MixedRates(Exception):
    def __init__(self) -> None:
        super().__init__("it joins steps that advance at different rates")


@dataclass(frozen=True)
class Field:
    """The receptive field of one layer on one axis.

    Each measure is the worst over all phases, and None if there is no local window to measure.
    """

    length_fn: LengthFunction | None
    components: tuple[Cycle[Taps], ...] = ()
    size: int | None = None
    reach: Reach = Reach.LOCAL
    reach_from: int | None = None
    """The first layer with this reach."""
    unbounded: bool = False
    """Whether this layer or one that feeds it is a recurrence or attention."""
    unknown_because: str | None = None
    """Why the layer cannot be modelled. Set only on that layer, and not on those after it."""
    scanned: bool = False
    """Whether this layer or one that feeds it is a scan."""
    lost_window: bool = False
    input_size: int | None = None
    at_one_size: bool = False
    """Whether a step without a pattern feeds this layer, so the axis is finite and the measures hold at one size."""

    @property
    def drifts(self) -> bool:
        """Whether the taps never repeat along the axis, as after a resize to a given size."""
        return self.length_fn is not None and any(
            component.jump != self.length_fn.jump for component in self.components
        )

    @cached_property
    def outputs_of_every_phase(self) -> range:
        """A range of outputs that covers every phase."""
        if self.length_fn is None or not self.components:
            return range(0)
        if not self.drifts:
            return range(common_period([len(self.length_fn.shortest), len(self.components[0].phases)]))
        if self.size is None:
            raise _MixedRates
        return range(self.size)

    @cached_property
    def _phases(self) -> list[Taps]:
        return [taps for n in self.outputs_of_every_phase if (taps := self.taps(n))]

    @cached_property
    def rf(self) -> int | None:
        return max((taps.width for taps in self._phases), default=None)

    @cached_property
    def holes(self) -> int | None:
        counts = [taps.holes for taps in self._phases]
        return None if None in counts else max((count or 0 for count in counts), default=None)

    @property
    def widest_gap(self) -> int:
        return max((taps.widest_gap for taps in self._phases), default=0)

    @cached_property
    def skipped(self) -> Fraction | None:
        """The fraction of the input that no output reads; None if that is unknown."""
        if self.reach != Reach.LOCAL or self.drifts or self.holes is None or not self._phases:
            return None
        period = self.components[0].advance
        unread = unread_residues(self._phases, period)
        return None if unread is None else Fraction(unread, period)

    @property
    def jump(self) -> Fraction | None:
        return self.length_fn.jump if self.length_fn else None

    @property
    def offset(self) -> int | None:
        taps = self.taps(0)
        return taps.first if taps else None

    def taps(self, n: int) -> Taps | None:
        """Returns the input positions that output n reads through its local window."""
        return value_at(self.components, n, union)

    def cycles_through(self, cycles: Sequence[Cycle[T]], step: LocalStep, combine: Combine[T]) -> tuple[Cycle[T], ...]:
        """Takes cycles with this field's phases through a step.

        With `at_one_size` they have many phases, and like blocks repeat that work, as does each trial of a fix.
        """
        is_small = max(self.size or 0, self.input_size or 0, step.cycle[0]) <= _MOST_REMEMBERED_POSITIONS
        through = _remembered if self.at_one_size and is_small else Cycle.through
        return tuple(through(cycle, step, combine) for cycle in cycles)

    def in_step(self, components: Sequence[Cycle[T]], combine: Combine[T]) -> tuple[Cycle[T], ...]:
        """Merges cycles as this field's components are merged.

        With `at_one_size`, the result has one phase per output, which keeps the periods from multiplying.
        """
        if not (components and self.at_one_size and self.size and self.input_size):
            return merged_components(components, combine)
        return (Cycle(tuple(value_at(components, n, combine) for n in range(self.size)), self.input_size),)


def fields_along(network: Network, axis: int) -> list[Field]:
    """Returns the field of every layer on this axis."""
    fields = _recurrence(network, axis, 0)
    widest = max((field.rf or 0 for field in fields if field.scanned and field.holes), default=0)
    if not widest:
        return fields
    # A scan also reads what lies before its newest position, and that fills holes.
    with_past = _recurrence(network, axis, widest)
    return [
        _with_holes_filled(field, longer) if field.scanned and field.holes else field
        for field, longer in zip(fields, with_past)
    ]


def _recurrence(network: Network, axis: int, history: int) -> list[Field]:
    """Computes each layer's field from its sources'. A scan reads `history` samples before its newest one."""
    size = network.layers[0].size[axis]
    fields = [Field(LengthFunction(), (Cycle((Taps(0, 0),), 1),), size, input_size=size)]
    room = MAX_STORED_BITS
    for index, layer in enumerate(network.layers[1:], 1):
        fields.append(field := field_of(layer, index, axis, fields, room, history))
        if field is not fields[layer.edges[0].source]:
            room -= sum(taps.width for component in field.components for taps in component.phases if taps and taps.gaps)
    return fields


def field_of(layer: Layer, index: int, axis: int, earlier: Sequence[Field], room: int, history: int = 0) -> Field:
    """Computes one layer's field on one axis. Holes are counted while their sets fit in `room` bits."""
    try:
        arrivals = [_through(earlier[edge.source], edge.steps[axis], index, room, history) for edge in layer.edges]
        field = _merged(arrivals, layer.size[axis], room)
        if field.length_fn and (measured := layer.measured_length_fns.get(axis)):
            field = replace(field, length_fn=measured)
        field = _within_the_input(field) if field.at_one_size and field is not earlier[layer.edges[0].source] else field
        _ = field.outputs_of_every_phase
    except (TooManyPhases, _MixedRates) as limit:
        sources = {edge.source: earlier[edge.source] for edge in layer.edges}
        if any(source.components for source in sources.values()) and any(
            source.reach == Reach.GLOBAL for source in sources.values()
        ):
            # The layer reads the whole axis anyway, so only its local window is lost.
            without_windows = [
                replace(source, components=(), lost_window=True) if n in sources else source
                for n, source in enumerate(earlier)
            ]
            return field_of(layer, index, axis, without_windows, room, history)
        return _unknown(index, str(limit))
    return field


def _within_the_input(field: Field) -> Field:
    """Returns the field with one phase for each output, and no tap beyond the ends of the input."""
    if not (field.size and field.input_size and field.components and field.length_fn):
        return field
    taps_per_output = (field.taps(n) for n in range(field.size))
    component = Cycle(tuple(taps and taps.clipped(field.input_size) for taps in taps_per_output), field.input_size)
    return replace(field, components=(component,), length_fn=field.length_fn.at_one_size(field.size, field.input_size))


def _with_holes_filled(field: Field, with_past: Field) -> Field:
    """Returns the field with the same windows, keeping only the holes that `with_past` has too."""

    def filled(component: Cycle[Taps]) -> Cycle[Taps]:
        long = next((longer for longer in with_past.components if longer.jump == component.jump), component)
        phases = (taps and (long.at(n) or taps).within(taps) for n, taps in enumerate(component.phases))
        return Cycle(tuple(phases), component.advance)

    return replace(field, components=tuple(map(filled, field.components)))


def _unknown(origin: int | None, reason: str | None = None) -> Field:
    # Known paths around an unknown layer give only a lower bound, so no window is kept.
    return Field(None, reach=Reach.UNKNOWN, reach_from=origin, unknown_because=reason)


def _through(field: Field, step: Step, index: int, room: int, history: int) -> Field:
    if step.unknown_because:
        return _unknown(field.reach_from if field.reach == Reach.UNKNOWN else index, step.unknown_because)
    if field.reach == Reach.UNKNOWN:
        return _unknown(field.reach_from)
    if step == SAME:
        return field
    if step.reach > field.reach:
        field = replace(field, reach=step.reach, reach_from=index)
    if step.reach:
        scanned = field.scanned or step.reach == Reach.PAST
        field = replace(field, unbounded=field.unbounded or step.is_learned, scanned=scanned)
    local = step.local
    combine = _union_within(room // (_phase_count([field]) * (local.cycle[0] if local else 1)))
    if history and step.reach == Reach.PAST:
        pasts = (
            Window(ceil(history / component.jump) + 1, before=ceil(history / component.jump))
            for component in field.components
        )
        field = replace(
            field,
            components=tuple(component.through(past, combine) for component, past in zip(field.components, pasts)),
        )
    return replace(
        field,
        length_fn=field.length_fn and field.length_fn.through(step),
        at_one_size=field.at_one_size or bool(local and not local.repeats),
        components=field.cycles_through(field.components, local, combine) if local else (),
    )


@lru_cache(256)
def _union_within(widest: int) -> Combine[Taps]:
    """Returns the same function for the same limit, so that the work with it can be remembered."""
    return partial(union, widest=widest)


def _phase_count(fields: Sequence[Field]) -> int:
    return max((len(component.phases) for field in fields for component in field.components), default=1)


def _merged(arrivals: Sequence[Field], size: int | None, room: int) -> Field:
    if len(arrivals) == 1 and arrivals[0].size == size:
        return arrivals[0]
    widest = max(arrivals, key=lambda field: (field.reach, -(field.reach_from or 0)))
    if widest.reach == Reach.UNKNOWN:
        reasons = (field.unknown_because for field in arrivals if field.unknown_because)
        return _unknown(widest.reach_from, next(reasons, None))
    length_fns = [field.length_fn for field in arrivals if field.length_fn]
    combine = partial(union, widest=room // _phase_count(arrivals))
    lost = any(field.lost_window for field in arrivals)
    components = (
        merged_components((component for field in arrivals for component in field.components), combine)
        if length_fns and not lost
        else ()
    )
    return Field(
        slowest(length_fns) if length_fns else None,
        components,
        size,
        widest.reach,
        widest.reach_from,
        any(field.unbounded for field in arrivals),
        scanned=any(field.scanned for field in arrivals),
        lost_window=lost,
        input_size=widest.input_size,
        at_one_size=any(field.at_one_size for field in arrivals),
    )


def narrowest_windows(network: Network, axis: int, fields: Sequence[Field]) -> list[int | None]:
    """Returns each layer's min RF on this axis; None for a layer without a local window."""
    paths: list[Cycle[Taps] | None] = [Cycle((Taps(0, 0),), 1)]
    for layer, field in zip(network.layers[1:], fields[1:]):
        arrivals: list[Cycle[Taps]] = []
        for edge in layer.edges if field.rf else ():
            path, step = paths[edge.source], edge.steps[axis].local
            if path and step:
                arrivals += [path] if step == SAME else field.in_step([path.through(step, _hull)], _hull)
        paths.append(min(filter(_width, arrivals), key=_width, default=None))
    return [_width(path) if path else None for path in paths]


def _hull(sets: Sequence[Taps]) -> Taps:
    return Taps(min(taps.first for taps in sets), max(taps.last for taps in sets))


def _width(path: Cycle[Taps]) -> int:
    return max((taps.width for taps in path.phases if taps), default=0)
