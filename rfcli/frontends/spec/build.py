"""Expands a spec's blocks into the layer list, and refuses a network that could not run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rfcli.errors import RfcliError, listing
from rfcli.frontends.spec.axes import axes_of
from rfcli.frontends.spec.entries import BLOCKS
from rfcli.frontends.spec.entries.entry import Branches, Incoming, Lowered, Merge, Repeat
from rfcli.frontends.spec.items import Item, LayerOrigin, Spec
from rfcli.frontends.spec.limits import MAX_MAGNITUDE, MAX_WORK
from rfcli.frontends.spec.names import Names, Scope
from rfcli.network import (
    INPUT,
    SAME,
    Edge,
    Layer,
    LengthFunction,
    Network,
    Output,
    Step,
    can_agree,
    length_fns_after,
    product,
    slowest,
    total,
)
from rfcli.network.cycle import TooManyPhases


@dataclass(frozen=True)
class _Signal:
    """The channels, size and length functions of a layer's output. A removed axis has no length function."""

    channels: int | None
    size: tuple[int | None, ...]
    length_fns: tuple[LengthFunction | None, ...]
    flat: bool = False

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        shape = (self.channels,) if self.flat else (self.channels, *self.size)
        return shape if any(shape[not self.flat :]) or self.channels else None


def build_network(spec: Spec, default_name: str) -> tuple[Network, list[LayerOrigin]]:
    """Returns the spec's network, and the origin of each of its layers."""
    builder = _Builder(spec)
    try:
        last = builder.chain(spec.items, INPUT, Scope())
    except TooManyPhases as limit:
        raise RfcliError(f"this layer is past the limits: {limit}", builder.current.place) from None
    builder.refuse_short_input()
    layers = tuple(builder.layers)
    read = {edge.source for layer in layers for edge in layer.edges}
    # A layer that nothing reads becomes a further output, so that the gate checks it too.
    ends = [last, *(index for index in range(1, len(layers)) if index not in read and index != last)]
    network = Network(
        name=spec.header.name or default_name,
        axes=builder.axes.names,
        layers=layers,
        outputs=tuple(Output(layers[index].name, index) for index in ends),
        params=total(*(layer.params for layer in layers)),
        syntax="yaml",
        group_outputs=builder.group_outputs,
        rate=spec.header.rate,
        notes=spec.notes,
    )
    return network, [
        LayerOrigin(item, signal.channels, signal.flat) for item, signal in zip(builder.items, builder.signals)
    ]


class _Builder:
    def __init__(self, spec: Spec) -> None:
        self.axes = axes_of(spec)
        self.names = Names(spec)
        count, given = len(self.axes.names), spec.header.input
        size = tuple(given.size) if isinstance(given.size, list) else (given.size,) * count
        self.signals = [_Signal(given.channels, size, (LengthFunction(),) * count)]
        self.layers = [
            Layer("input", "input", (), size, self.signals[INPUT].shape, elements=self._elements(self.signals[INPUT]))
        ]
        self.group_outputs: dict[str, int] = {}
        self.current = spec.items[0]
        self.items = [self.current]
        self.work = 0
        self.shortest_input = [1] * count
        self.starved: tuple[Item, str, int] | None = None

    def chain(self, items: Sequence[Item], previous: int, scope: Scope) -> int:
        for item in items:
            self.current = item
            name = self.names.claim(item, scope)
            sources = self._sources(item, previous)
            if isinstance(item.keys, Merge):
                previous = self._merge(item, item.type, name, sources, scope)
            elif item.type in BLOCKS:
                previous = self._block(item, sources[0], scope.inside(name, named=bool(item.keys.name)))
                self.group_outputs[name] = previous
            else:
                previous = self._single(item, name, sources[0], scope)
            self.names.record(item, name, previous)
        return previous

    def _sources(self, item: Item, previous: int) -> list[int]:
        sources = [self.names.find(item, name) for name in item.keys.source or ()]
        if not isinstance(item.keys, Merge):
            if len(sources) > 1:
                raise item.error("only add, concat and mul take several names in `from`", "from")
            return sources or [previous]
        return sources if len(sources) > 1 else [previous, *sources]

    def _block(self, item: Item, source: int, scope: Scope) -> int:
        if isinstance(item.keys, Repeat):
            for iteration in range(item.keys.repeat):
                inner = scope.in_iteration(iteration, named=bool(item.keys.name))
                source = self.group_outputs[inner.groups[-1]] = self.chain(item.bodies[0], source, inner)
            return source
        ends = [self.chain(body, source, scope) for body in item.bodies]
        kind = item.keys.merge if isinstance(item.keys, Branches) else "add"
        self.current = item
        return self._merge(item, kind, self.names.make_up(kind, scope), ends, scope)

    def _single(self, item: Item, name: str, source: int, scope: Scope) -> int:
        if item.axes_implied not in (None, len(self.axes.names)) and not self.signals[source].flat:
            raise item.error(f"this layer is {item.axes_implied}-dimensional, but {self.axes}", "type")
        incoming = self.signals[source]
        stated = getattr(item.keys, "in_channels", None)
        if stated and incoming.channels and stated != incoming.channels:
            raise item.error(f"this layer expects {stated} channels but gets {incoming.channels}", "in_channels")
        lowered = item.keys.lower(item, Incoming(self.axes, incoming.channels or stated, incoming.size))
        if incoming.flat and hasattr(item.keys, "kernel"):
            raise item.error(f"a {item.type} cannot follow `flatten`, which removed the axes")
        signal = self._after(item, name, incoming, lowered)
        macs = total(product(lowered.macs_per_output, *signal.size), product(lowered.macs_per_input, *incoming.size))
        edges = (Edge(source, lowered.steps),)
        return self._append(item, item.type, name, edges, signal, scope, lowered.params, macs, lowered.held)

    def _after(self, item: Item, name: str, incoming: _Signal, lowered: Lowered) -> _Signal:
        sizes, length_fns = [], []
        for axis, (step, size, length_fn) in enumerate(zip(lowered.steps, incoming.size, incoming.length_fns)):
            local = step.local
            least = local.shortest_input if local else 0
            after = length_fn and length_fn.through(step)
            length = 1 if local is None else size and local.length(size)
            if length_fn and after:
                need = max(after.needs(1), length_fn.needs(least))
                self.shortest_input[axis] = max(self.shortest_input[axis], need)
            if size and length is not None and (length < 1 or size < least):
                if length_fn is None:
                    raise item.error("this layer has a window, but a global pool left only one position")
                self.starved = self.starved or (item, name, axis)
                length = None
            sizes.append(length)
            length_fns.append(after)
        return _Signal(lowered.channels, tuple(sizes), tuple(length_fns), lowered.flat or incoming.flat)

    def _merge(self, item: Item, kind: str, name: str, sources: list[int], scope: Scope) -> int:
        signals = [self.signals[source] for source in sources]
        sizes, length_fns = zip(*(self._aligned(item, sources, axis) for axis in range(len(self.axes.names))))
        widths = [signal.channels for signal in signals]
        known = {width for width in widths if width}
        if kind != "concat" and len(known - {1}) > 1:
            raise item.error(f"cannot {kind} branches with different channels: {self._each(sources, widths)}")
        channels = total(*widths) if kind == "concat" else max(known, default=None)
        signal = _Signal(channels, sizes, length_fns, all(signal.flat for signal in signals))
        edges = tuple(Edge(source, (SAME,) * len(sizes)) for source in sources)
        return self._append(item, kind, name, edges, signal, scope)

    def _aligned(self, item: Item, sources: list[int], axis: int) -> tuple[int | None, LengthFunction | None]:
        """Returns the size and length function of a merge. A globally pooled branch is broadcast over the others."""
        placed = {source: length_fn for source in sources if (length_fn := self.signals[source].length_fns[axis])}
        if not placed:
            return self.signals[sources[0]].size[axis], None
        length_fns, on = list(placed.values()), f"on the {self.axes.names[axis]} axis"
        sizes = [self.signals[source].size[axis] for source in placed]
        if len({length_fn.jump for length_fn in length_fns}) > 1:
            jumps = self._each(list(placed), [length_fn.jump for length_fn in length_fns])
            raise item.error(f"merged branches have different jumps {on}: {jumps}")
        if not can_agree(length_fns) and not self._agree_since_fork(list(placed), axis):
            lengths = self._each(list(placed), sizes) if None not in sizes else self._gap(placed)
            raise item.error(f"merged branches have different sizes {on}: {lengths}; pad or crop to match")
        return None if None in sizes else min(size or 0 for size in sizes), slowest(length_fns)

    def _agree_since_fork(self, ends: list[int], axis: int) -> bool:
        """Whether the branches can agree in length, counted from their fork.

        Counting from the input is not enough, since upsampling before the fork can skip every length that fits.
        """
        frontier = set(ends)
        while len(frontier) > 1:
            latest = max(frontier)
            frontier = frontier - {latest} | {edge.source for edge in self.layers[latest].edges}
        length_fns = length_fns_after(self.layers, axis, frontier.pop())
        return can_agree([length_fns[end] for end in ends])

    def _gap(self, placed: dict[int, LengthFunction]) -> str:
        longest, *_, shortest = sorted(placed, key=lambda source: placed[source].needs(1))
        outputs = (placed[shortest].needs(1) - placed[longest].needs(1)) / placed[longest].jump
        return f"{self.layers[shortest].name} is {max(1, int(outputs))} shorter than {self.layers[longest].name}"

    def _each(self, sources: Sequence[int], values: Sequence[object]) -> str:
        return listing(f"{self.layers[source].name} has {value}" for source, value in zip(sources, values))

    def _append(
        self,
        item: Item,
        kind: str,
        name: str,
        edges: tuple[Edge, ...],
        signal: _Signal,
        scope: Scope,
        params: int | None = 0,
        macs: int | None = 0,
        held: int | None = None,
    ) -> int:
        self._keep_within_limits(item, edges, signal)
        size = tuple(length if length_fn else None for length, length_fn in zip(signal.size, signal.length_fns))
        layer = Layer(name, kind, edges, size, signal.shape, params, macs, scope.groups, item.place)
        self.layers.append(replace(layer, elements=self._elements(signal), held=held))
        self.signals.append(signal)
        self.items.append(item)
        return len(self.layers) - 1

    def _elements(self, signal: _Signal) -> int | None:
        whole = Incoming(self.axes, signal.channels, signal.size)
        return product(whole.channels, whole.per_step, whole.steps)

    def _keep_within_limits(self, item: Item, edges: tuple[Edge, ...], signal: _Signal) -> None:
        length_fns = [length_fn for length_fn in signal.length_fns if length_fn]
        counts = (
            signal.channels,
            *signal.size,
            *(max(length_fn.advance, abs(length_fn.needs(1))) for length_fn in length_fns),
        )
        if any(count and count > MAX_MAGNITUDE for count in counts):
            raise item.error(f"here the jump, a length or the channels pass the limit of {MAX_MAGNITUDE:.0e}")
        for edge in edges:
            for step, before, after in zip(edge.steps, self.signals[edge.source].length_fns, signal.length_fns):
                self.work += _taps_to_follow(step, len(before.shortest), len(after.shortest)) if before and after else 0
        if self.work > MAX_WORK:
            raise item.error(
                f"by this layer, upsampling and copied padding pass the limit of {MAX_WORK:,} taps to follow"
            )

    def refuse_short_input(self) -> None:
        """Raises if the input is too short. Called after the last layer, to name the length that all layers need."""
        if self.starved:
            item, name, axis = self.starved
            raise item.error(
                f"the input is too small for {name}: it has {self.layers[INPUT].size[axis]} positions on the "
                f"{self.axes.names[axis]} axis, and the network needs at least {self.shortest_input[axis]}"
            )


def _taps_to_follow(step: Step, phases_before: int, phases: int) -> int:
    kernel, local = step.kernel_size, step.local
    copies = local is not None and local.padding_mode != "zeros" and not local.upsamples
    copied = -local.sources(0)[0] // local.cycle[1] * kernel if local and copies else 0
    return max(copied, 0) + phases * min(kernel, phases_before)
