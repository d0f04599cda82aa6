"""How long an output waits for the newest sample that it reads, and which layers cause the wait."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, floor

from rfcli.analysis.borders import BorderReads
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import INPUT, Layer, Reach, Role

SIGNAL_WAIT = "signal"
"""The type of the share that a further signal causes."""


@dataclass(frozen=True)
class Share:
    """The part of the latency that one layer causes."""

    layer: Layer
    samples: int


@dataclass(frozen=True)
class Latency:
    """The longest wait of any output, split into the shares of the layers that cause it."""

    shares: tuple[Share, ...]
    """The shares in execution order. The first is the input's, since an output waits at least for its own sample."""
    when: str = ""
    """The scenario in which this latency occurs, such as "at a length of 65"."""

    @property
    def samples(self) -> int:
        return sum(share.samples for share in self.shares)

    def with_wait(self, cause: str, samples: int, type: str = "wait") -> "Latency":
        """Returns the latency with an added wait that no layer causes, if `samples` is positive."""
        share = Share(Layer(cause, type, (), ()), samples)
        return replace(self, shares=(*self.shares, share)) if samples > 0 else self


def latency_of(timing: Lookahead, end: int, border: BorderReads) -> Latency | None:
    """Returns the longest wait of any output of the layer `end`; None if that is unbounded or unknown."""
    field, layers = timing.fields[end], timing.network.layers
    if field.reach > Reach.PAST or field.length_fn is None or border.widespread:
        return None
    newest = ((n, timing.newest_sample(end, n)) for n in field.outputs_of_every_phase)
    waits = {n: sample - _input_position(timing, end, n) for n, sample in newest if sample is not None}
    worst = max(waits, key=waits.__getitem__, default=None)
    shares = {INPUT: 1} | ({} if worst is None else _shares_after_padding([*_path(timing, end, worst)][::-1]))
    for cause, early in border.early.items():
        so_far = sum(shares.values())
        longer = [
            (wait, sample)
            for n, sample in early.items()
            if (wait := sample - _input_position(timing, end, n) + 1) > so_far
        ]
        if any(sample >= border.far[cause] for _, sample in longer):
            return None
        if longer:
            shares[cause] = shares.get(cause, 0) + max(longer)[0] - so_far
    latency = Latency(tuple(Share(layers[index], shares[index]) for index in sorted(shares)))
    least = timing.network.least_latency + _undone_delay(timing, end)
    return latency.with_wait("the filling of a chunk", least - latency.samples)


def _undone_delay(timing: Lookahead, end: int) -> int:
    """Returns the samples by which a step graph gives an output late. A listener has to wait for them."""
    layer = timing.network.layers[end]
    step = layer.edges[0].steps[timing.axis].local if layer.role == Role.ALIGNMENT else None
    return ceil(step.crops[0] * (timing.fields[end].jump or 0)) if step else 0


def _input_position(timing: Lookahead, layer: int, n: int) -> int:
    return floor(n * (timing.fields[layer].jump or 0))


def _path(timing: Lookahead, layer: int, n: int) -> Iterator[tuple[int, int]]:
    """Follows an output back to its newest sample, and yields each layer on that path with how far it reads ahead."""
    while layer != INPUT:
        _, _, source, position = max(_sources(timing, layer, n))
        yield layer, _input_position(timing, source, position) - _input_position(timing, layer, n)
        layer, n = source, position


def _sources(timing: Lookahead, layer: int, n: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields an output's latest sources, each as (newest input sample, tie-breaker, source layer, position)."""
    for edge in timing.network.layers[layer].edges:
        step = edge.steps[timing.axis]
        period = max((len(component.phases) for component in timing.newest[edge.source]), default=0)
        read = step.local.sources(n) if step.local and period else ()
        positions = read[-period:] if isinstance(read, range) else read
        if step.reach == Reach.PAST and read:
            positions = range(max(positions) - period, max(positions) + 1)
        for position in positions:
            if (sample := timing.newest_sample(edge.source, position)) is not None:
                # Among copies of one step the first wins, so that no layer is blamed for earlier upsampling.
                yield sample, -_input_position(timing, edge.source, position), edge.source, position


def _shares_after_padding(reaches: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Returns each layer's share of the wait. Left padding cancels the waits of later layers, then of earlier ones."""
    shares, credit = {}, 0
    for layer, reach in reaches:
        shares[layer], credit = max(0, reach - credit), max(0, credit - reach)
    for layer in reversed(shares):
        shares[layer], credit = max(0, shares[layer] - credit), max(0, credit - shares[layer])
    return {layer: share for layer, share in shares.items() if share}
