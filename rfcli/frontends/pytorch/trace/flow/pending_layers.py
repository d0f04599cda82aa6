"""Layers while the model still runs: they have no names yet, and some will turn out unused."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import gcd

from torch import nn

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.flow.memo import Memo
from rfcli.frontends.pytorch.trace.flow.patterns import BORDER
from rfcli.frontends.pytorch.trace.flow.positions import Codebook
from rfcli.network import SAME, TIME, Edge, LengthFunction, Reach, Resample, Role, Step, Unknown, Window

UNREADABLE = "it may be masked by a tensor on the meta device, which holds no values"
_ANY_LENGTH = 1 << 30


@dataclass(eq=False, slots=True)
class ModuleCall:
    module: nn.Module
    path: str
    turn: int
    """1 for the module's first call."""
    alias: "ModuleCall | None" = None
    """For a module that several blocks share, this call as the block that makes it would name and count it."""

    @property
    def named(self) -> "ModuleCall":
        return self.alias or self


@dataclass(eq=False, slots=True)
class Operation:
    """One operator call on tensors that depend on the input."""

    name: str
    type: str
    caller: ModuleCall
    place: Place | None
    order: int
    shape: tuple[int, ...] = ()
    params: int = 0
    macs: int = 0
    held: int = 0
    """The numbers that it would have to keep when live, if it kept every step: see `Layer.held`."""
    boxes: tuple[dict[int, Step], ...] = ()
    """The rectangles of a masked kernel, with a step for each dimension: see `Edge.boxes`."""
    masks_by_channel: bool = False
    weighted: bool = False
    whole_module: bool = False
    """Whether it stands for a whole module, which has a user's rule."""
    learned: bool = False
    """Whether it weighs positions by parameters or by content, so it can carry a detail from far away."""
    slides: bool = False
    """Whether it ran a window over a tensor that was not yet a layer's output."""
    is_body: bool = False
    """Whether it slides, scans or attends along something that is no axis, such as what a dense layer made of one."""
    unreadable: bool = False
    """Whether it was given what may be a mask, on the meta device."""
    mixes_rows: bool = False
    soft_mask: tuple[float, float] | None = None
    """A fill that masks only while the scores are small, and the largest score."""
    adaptive: bool = False
    on_a_piece: bool = False
    """Whether it has weights, and got only a stretch of the time axis."""
    pads_with_zeros: bool = False
    sized: bool = False
    """Whether it was given its output's size, which may or may not follow the input's."""
    earlier: tuple["Operation", ...] = ()
    """The operations before it that have made no layer either."""
    waited: int = 0
    """How many operations in a row, this one included, have made no layer."""
    counted: bool = False
    """Whether its cost has been added to a layer's."""
    pending_layer: int | None = None
    """The index of the pending layer that has counted its cost."""


@dataclass
class PendingLayer:
    edges: tuple[Edge, ...]
    size: tuple[int | None, ...]
    operation: Operation | None
    """None for a helper layer, which is kept only if a real one reads it."""
    shape: tuple[int, ...] = ()
    params: int = 0
    macs: int = 0
    held: int = 0
    unknown: bool = False
    dims: tuple[int | None, ...] = ()
    has_body: bool = False
    """Whether one of its operations has `is_body`, so that it is no part of a classifier's head."""
    is_fitted: bool = False
    has_copies: bool = False
    """Whether it, or a layer before it, fills its border with other steps."""
    repeats: tuple[int, ...] = ()
    """Per axis, how many neighbouring positions are copies of one step, as far as what they read goes."""
    piece_of: int | None = None
    """The crop that cut out the short piece of the signal that this layer works on."""
    successor: int | None = None
    """The layer that has taken over its work, as the end of a loop does for every iteration."""
    length_fns: dict[int, LengthFunction] = field(default_factory=dict)
    """By axis, a length function that does not follow from the steps."""


@dataclass(frozen=True)
class Fitting:
    """How a trace makes layers where the usual way has found no pattern."""

    lists: frozenset[int] = frozenset()
    """The axes on which a table without a pattern becomes a step as it is."""
    exact: frozenset[int] = frozenset()
    """The axes on which a pattern must hold for every output."""
    waits: frozenset[int] = frozenset()
    """The axes on which a piece of the signal makes no layer, since a loop will join it with the other pieces."""
    scans: frozenset[int] = frozenset()
    """The axes on which a scan along flattened axes may be rounded up to global. Time is never one of them."""

    @classmethod
    def exactly(cls, axes: Sequence[str]) -> "Fitting":
        """Returns the fitting that rounds nothing along time, not even what a single iteration of a loop reads."""
        time = frozenset([axes.index(TIME)] if TIME in axes else [])
        return cls(lists=frozenset(range(len(axes))), exact=time, waits=time)


@dataclass
class PendingNetwork:
    layers: list[PendingLayer]
    fitting: Fitting = field(default_factory=Fitting)
    rows: int = 1
    """The number of rows in the batch."""
    axes: int = 1
    """The number of axes of the model's first input."""
    gives_up_on: int | None = None
    """An axis on which blocks without a pattern end the run, since another fitting can be tried."""
    gives_up_on_scans: bool = False
    """Whether a scan along flattened axes that has made no layer ends the run, for `Fitting.scans` to follow it."""
    traced_back_without_pattern: int = 0
    """How many layers have been traced back through for a pattern that did not show."""
    weights_waiting: int = 0
    """How many operations with weights of their own have run since the last layer was made."""
    graph_break: int | None = None
    """The last layer through which a value left for Python. Anything after it may depend on that value."""
    has_rough_loop: bool = False
    """Whether a loop was joined from layers of its single iterations, and shows no clean pattern."""
    failures: Counter[object] = field(default_factory=Counter)
    """How often no layer could be made, for each place in the model."""
    labellings: Memo = field(default_factory=Memo)
    _books: dict[int, Codebook] = field(default_factory=dict)

    def books(self, layer: int) -> tuple[Codebook, ...]:
        lengths = [length or 1 for length in self.layers[layer].size]
        self._books.update({length: Codebook(length) for length in lengths if length not in self._books})
        return tuple(self._books[length] for length in lengths)

    def add(
        self,
        edges: Iterable[Edge],
        size: tuple[int | None, ...],
        operation: Operation | None,
        absorbed: Iterable[Operation] = (),
    ) -> int:
        """Adds a layer. `absorbed` are earlier operations that get no layer of their own; it takes their cost."""
        edges, done = tuple(dict.fromkeys(edges)), (*absorbed, operation) if operation else ()
        if any(step.unreadable for step in done):
            edges = tuple(map(_doubting_global, edges))
        sources = [self.layers[edge.source] for edge in edges]
        unknown = any(source.unknown for source in sources) or any(
            step.unknown_because for edge in edges for step in edge.steps
        )
        if self.graph_break is not None and not unknown:
            edges, unknown = (*edges, Edge(self.graph_break, (SAME,) * len(size))), True
        pending_layer = PendingLayer(edges, size, operation, operation.shape if operation else (), unknown=unknown)
        if any(_keeps_little(edge.steps, source.size) for edge, source in zip(edges, sources)):
            pending_layer.piece_of = len(self.layers)
        elif sources and all(source.piece_of for source in sources):
            pending_layer.piece_of = sources[0].piece_of
        pending_layer.has_copies = any(source.has_copies for source in sources) or any(
            step.local.copies(_ANY_LENGTH) for edge in edges for step in edge.steps if step.local
        )
        pending_layer.has_body = any(step.is_body for step in done)
        pending_layer.repeats = tuple(
            gcd(*(_repeats(edge.steps[axis], source.repeats[axis]) for edge, source in zip(edges, sources)))
            for axis in range(len(size))
        )
        for step in done:
            if not step.counted:
                pending_layer.params += step.params
                pending_layer.macs += step.macs
                pending_layer.held += step.held
                step.counted, step.pending_layer = True, len(self.layers)
        self.layers.append(pending_layer)
        self.weights_waiting = 0
        return len(self.layers) - 1


def _doubting_global(edge: Edge) -> Edge:
    return replace(
        edge, steps=tuple(Unknown(UNREADABLE) if step.reach == Reach.GLOBAL else step for step in edge.steps)
    )


def _repeats(step: Step, before: int) -> int:
    if isinstance(step, Resample) and step.mode == "nearest" and step.rate.denominator == 1:
        return before * step.rate.numerator
    return before if step == SAME else 1


def _keeps_little(steps: tuple[Step, ...], size: tuple[int | None, ...]) -> bool:
    return any(
        isinstance(step, Window) and length and -(step.before + step.after) > BORDER * length
        for step, length in zip(steps, size)
    )


def likeliest_cause(operations: list[Operation]) -> Operation | None:
    """Picks, of operations that led to no pattern, the attention if there is one, or else the first."""
    attending = (step for step in operations if Role.of(step.type) == Role.ATTENTION)
    return next(attending, next(iter(operations), None))


def uncounted(trail: Iterable[Operation]) -> list[Operation]:
    """Returns the operations that have made no layer since the last layers, in running order."""
    found: set[Operation] = set()
    pending = list(trail)
    while pending:
        step = pending.pop()
        if step not in found and not step.counted:
            found.add(step)
            pending.extend(step.earlier)
    return sorted(found, key=lambda step: step.order)
