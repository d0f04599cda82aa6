"""Leaks that only the outputs at a border have, such as those of reflected or circular padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from rfcli.analysis.lookahead import Lookahead
from rfcli.network import INPUT, Edge, LocalStep, Reach

ENDLESS = 1 << 900
"""The length assumed for an axis of unknown size, so that its end is later than any due sample."""
_FAR = ENDLESS >> 100
MAX_FOLLOWED = 1 << 14
MAX_FOLLOWED_IN_ALL = 1 << 18
"""The most outputs with a border copy to follow, per layer and in total. Past either, the copy counts as a leak."""

Early = dict[int, int]
"""Maps each output that reads a newer sample than the interior's pattern says to that sample."""


@dataclass(frozen=True)
class BorderLeak:
    """A leak in which a layer copies later samples to the border, and an output reads them before they are due."""

    layer: int
    """The layer that makes the copies."""
    output: int | None = None
    """The first output of the reported layer that reads ahead; None if there are too many to follow."""
    sample: int | None = None
    """The sample that `output` reads; None for the end of an input of unknown length."""
    widespread: bool = True
    """Whether a scan or a wide window spreads the leak to most outputs, so the interior's lookahead says little."""
    ahead: int | None = None
    """The furthest that any output reads past its due sample; None if that may grow with the input."""


@dataclass(frozen=True)
class BorderReads:
    """The border copies of each layer that reach one reported layer."""

    early: dict[int, Early]
    """For each layer that makes copies, the reported layer's outputs that read them."""
    widespread: set[int]
    """The layers whose copies reach too many outputs to follow."""
    far: dict[int, int]
    """For each such layer, the first sample that may be a copy of the input's end, which no chunk or budget covers."""


def border_reads(lookahead: Lookahead, reported: int) -> BorderReads:
    """Follows each layer's border copies to the reported layer."""
    if lookahead.fields[reported].length_fn is None:
        return BorderReads({}, set(), {})
    live: dict[int, dict[int, Early]] = {}
    widespread: set[int] = set()
    followed = 0
    for index in lookahead.network.feeding([reported]):
        live[index] = _early_outputs(lookahead, index, live)
        followed += sum(map(len, live[index].values()))
        # A copy that is no longer followed counts as a leak, so the limits cannot hide one.
        limit = MAX_FOLLOWED if followed < MAX_FOLLOWED_IN_ALL else 0
        widespread.update(cause for cause, early in live[index].items() if len(early) >= limit)
        live[index] = {cause: early for cause, early in live[index].items() if cause not in widespread}
    return BorderReads(
        live[reported], widespread, {cause: _far_threshold(lookahead, cause) for cause in live[reported]}
    )


def _far_threshold(lookahead: Lookahead, cause: int) -> int:
    """Returns the first sample that may be a copy of the input's end.

    Reflect and replicate padding read equally far on any input. For other copies, a single input length does not show
    where they come from.
    """
    steps = (step.local for step in lookahead.network.layers[cause].along(lookahead.axis))
    is_near = all(step and step.padding_mode in ("reflect", "replicate") for step in steps)
    return (_FAR if is_near else lookahead.fields[INPUT].size or _FAR) // 2


def border_leaks(lookahead: Lookahead, reported: int, reads: BorderReads, chunk: int) -> list[BorderLeak]:
    """Returns the copies that are read before they are due. A later crop or delay may have made the others safe."""
    length_fn = lookahead.fields[reported].length_fn
    leaks = [BorderLeak(cause) for cause in reads.widespread]
    for cause, early in reads.early.items():
        assert length_fn is not None
        far = reads.far[cause]
        ahead = {n: sample - max(length_fn.due(n, chunk if sample < far else 1), 0) for n, sample in early.items()}
        if leaking := [n for n in ahead if ahead[n] > 0]:
            sample = early[min(leaking)]
            is_widespread = 2 * len(leaking) > (lookahead.fields[reported].size or ENDLESS)
            furthest = max(ahead.values()) if all(early[n] < far for n in leaking) else None
            leaks.append(BorderLeak(cause, min(leaking), sample if sample < _FAR else None, is_widespread, furthest))
    return sorted(leaks, key=lambda leak: leak.layer)


def _early_outputs(lookahead: Lookahead, index: int, live: dict[int, dict[int, Early]]) -> dict[int, Early]:
    field = lookahead.fields[index]
    early_by_cause: dict[int, Early] = {}
    for edge in lookahead.network.layers[index].edges if field.length_fn else ():
        first = local.first_reader if (local := edge.steps[lookahead.axis].local) else 0
        for cause, n, sample in _arrivals(lookahead, index, edge, live[edge.source]):
            interior = lookahead.newest_sample(index, n)
            if first <= n < (field.size or ENDLESS) and (interior is None or sample > interior):
                early = early_by_cause.setdefault(cause, {})
                early[n] = max(sample, early.get(n, sample))
    return early_by_cause


def _arrivals(
    lookahead: Lookahead, index: int, edge: Edge, upstream: dict[int, Early]
) -> Iterator[tuple[int, int, int]]:
    """Yields triples of the layer at fault, an output, and a sample that this output reads."""
    step = edge.steps[lookahead.axis]
    local = step.local
    if local is None:
        return
    if step.reach == Reach.PAST:
        upstream = {cause: _carried_by_scan(lookahead, edge.source, early) for cause, early in upstream.items()}
    for cause, early in upstream.items():
        yield from ((cause, n, early[source]) for source, n in _readers(local, early))
    for n, sources in local.copies(lookahead.fields[edge.source].size or ENDLESS).items():
        for source in sources:
            if (sample := lookahead.newest_sample(edge.source, source)) is not None:
                yield index, n, sample
            yield from ((cause, n, early[source]) for cause, early in upstream.items() if source in early)


def _readers(step: LocalStep, early: Early) -> Iterator[tuple[int, int]]:
    """Pairs each early source with the outputs that read it."""
    outputs, advance = step.cycle
    by_remainder: dict[int, list[tuple[int, int]]] = {}
    for phase in range(outputs):
        for source in step.sources(phase):
            by_remainder.setdefault(source % advance, []).append((phase, source))
    for position in early:
        for phase, source in by_remainder.get(position % advance, ()):
            yield position, phase + (position - source) // advance * outputs


def _carried_by_scan(lookahead: Lookahead, layer: int, early: Early) -> Early:
    """Follows an early sample through a scan, which carries it forward until the interior's pattern catches up."""
    carried: Early = {}
    newest, last = -1, max(early)
    for n in count(min(early)):
        newest = max(newest, early.get(n, -1))
        interior = lookahead.newest_sample(layer, n)
        if interior is None or newest > interior:
            carried[n] = newest
        elif n >= last:
            break
        if len(carried) >= 2 * MAX_FOLLOWED or n + 1 == lookahead.fields[layer].size:
            break
    return carried
