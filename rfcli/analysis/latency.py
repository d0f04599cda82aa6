"""How long an output waits for its newest sample, and which layers make it wait."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import floor

from rfcli.analysis.borders import BorderReads
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import INPUT, Layer, Reach


@dataclass(frozen=True)
class Share:
    layer: Layer
    samples: int


@dataclass(frozen=True)
class Latency:
    shares: tuple[Share, ...]
    """In running order. The first is the input's: an output waits at least for its own sample."""
    when: str = ""
    """The condition under which it is this long, such as "at a length of 65"."""

    @property
    def samples(self) -> int:
        return sum(share.samples for share in self.shares)

    def with_wait(self, cause: str, samples: int) -> "Latency":
        """Adds a wait that is no layer's doing, if there is one."""
        share = Share(Layer(cause, "wait", (), ()), samples)
        return replace(self, shares=(*self.shares, share)) if samples > 0 else self


def latency_of(timing: Lookahead, end: int, border: BorderReads) -> Latency | None:
    """Finds the longest wait of any output of a layer; None if that has no bound, or is unknown."""
    field, layers = timing.fields[end], timing.network.layers
    if field.reach > Reach.PAST or field.length_fn is None or border.widespread:
        return None
    newest = ((n, timing.newest_sample(end, n)) for n in field.telling_outputs)
    waits = {n: sample - _place(timing, end, n) for n, sample in newest if sample is not None}
    worst = max(waits, key=waits.__getitem__, default=None)
    shares = {INPUT: 1} | ({} if worst is None else _netted([*_path(timing, end, worst)][::-1]))
    for cause, early in border.early.items():
        so_far = sum(shares.values())
        longer = [
            (wait, sample) for n, sample in early.items() if (wait := sample - _place(timing, end, n) + 1) > so_far
        ]
        if any(sample >= border.far[cause] for _, sample in longer):
            return None
        if longer:
            shares[cause] = shares.get(cause, 0) + max(longer)[0] - so_far
    latency = Latency(tuple(Share(layers[index], shares[index]) for index in sorted(shares)))
    return latency.with_wait("the filling of a chunk", timing.network.least_latency - latency.samples)


def _place(timing: Lookahead, layer: int, n: int) -> int:
    return floor(n * (timing.fields[layer].jump or 0))


def _path(timing: Lookahead, layer: int, n: int) -> Iterator[tuple[int, int]]:
    """Follows an output back to its newest sample. Yields each layer on the way, with how far ahead it reaches."""
    while layer != INPUT:
        _, _, source, position = max(_sources(timing, layer, n))
        yield layer, _place(timing, source, position) - _place(timing, layer, n)
        layer, n = source, position


def _sources(timing: Lookahead, layer: int, n: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields what an output reads last: the newest sample behind it, a rank among equals, its layer and position."""
    for edge in timing.network.layers[layer].edges:
        step = edge.steps[timing.axis]
        period = max((len(component.phases) for component in timing.newest[edge.source]), default=0)
        read = step.local.sources(n) if step.local and period else ()
        positions = read[-period:] if isinstance(read, range) else read
        if step.reach == Reach.PAST and read:
            positions = range(max(positions) - period, max(positions) + 1)
        for position in positions:
            if (sample := timing.newest_sample(edge.source, position)) is not None:
                # Of copies of one step the first counts, so that no layer is charged for the upsampling before it.
                yield sample, -_place(timing, edge.source, position), edge.source, position


def _netted(reaches: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Lets padding on the left pay for the windows after it. What is left of it pays for those before."""
    shares, credit = {}, 0
    for layer, reach in reaches:
        shares[layer], credit = max(0, reach - credit), max(0, credit - reach)
    for layer in reversed(shares):
        shares[layer], credit = max(0, shares[layer] - credit), max(0, credit - shares[layer])
    return {layer: share for layer, share in shares.items() if share}
