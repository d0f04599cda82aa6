"""Holds what a tensor reads against a question's rule, and finds the layer at fault."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from rfcli.analysis.answers import Breach
from rfcli.analysis.questions import Horizon, MaxLookahead, Question
from rfcli.network import Layer, Role
from rfcli.network.taint import NONE, Node, Numbers, Reads

_AIMED = 3
_MIXING_ROLES = set(Role) - {Role.PADDING, Role.BATCH_NORM, Role.OTHER}


@dataclass(frozen=True)
class Applied:
    """A question, applied to inputs of a given size."""

    question: Question
    grid: tuple[int, ...]
    """The sizes of the first input's axes that positions run over."""
    count: int
    """The number of positions of the question's own input."""

    @property
    def length(self) -> int:
        return prod(self.grid)

    def limit(self, own: Numbers) -> Numbers:
        return np.asarray(self.question.limit(own, self.length, self.count))

    def newest_by_position(self, reads: Reads | None, own: Numbers) -> tuple[Numbers, Numbers]:
        """Returns each own position, and the newest position that it reads of those that the rule is about."""
        read = np.array(NONE) if reads is None else reads.highest
        if reads and reads.includes:
            read = np.where(reads.includes(own), own, NONE)
        positions, inverse = np.unique(own, return_inverse=True)
        newest = np.full(len(positions), NONE)
        np.maximum.at(newest, *(array.ravel() for array in np.broadcast_arrays(inverse.reshape(own.shape), read)))
        return positions, newest

    def exceeds(self, own: Numbers, newest: Numbers) -> NDArray[np.bool_]:
        return np.asarray(newest > (NONE if self.question.excludes else np.maximum(self.limit(own), NONE)))

    def must_read(self, own: Numbers) -> NDArray[np.bool_]:
        """Marks the outputs that must read their limit. In raster order, that tap may not lie in another row."""
        limit, question = self.limit(own), self.question
        is_exact = isinstance(question, MaxLookahead) and question.is_exact
        is_in_reach = len(self.grid) == 1 or abs(limit - own).max() >= self.grid[-1]
        in_its_row = is_in_reach | (limit // self.grid[-1] == own // self.grid[-1])
        return np.asarray(is_exact & (limit >= 0) & (limit < self.count) & in_its_row)

    def falls_short(self, own: Numbers, newest: Numbers) -> NDArray[np.bool_]:
        return np.asarray(self.must_read(own) & (newest < self.limit(own)))


@dataclass(frozen=True)
class Traced:
    """A breach that a trace shows."""

    breach: Breach
    aimed: tuple[int, ...]
    """Some of the positions that are read against the rule, as it counts them."""
    count: int
    """How many positions of the output break the rule."""


def breach_of(
    applied: Applied, end: Node, taint: int, own: Numbers, name: str, *, must_read: bool = True
) -> Traced | None:
    """Returns an output that breaks the rule, preferably one far from the border; None if there is none."""
    positions, newest = applied.newest_by_position(end.reads.get(taint), own)
    for is_wrong in (applied.exceeds, *[applied.falls_short] * must_read):
        wrong = np.flatnonzero(is_wrong(positions, newest))
        if not wrong.size:
            continue
        middle = np.ravel_multi_index([size // 2 for size in applied.grid], applied.grid)
        chosen = wrong[abs(positions[wrong] - middle).argmin()]
        spread = wrong[np.linspace(0, wrong.size - 1, _AIMED, dtype=int)]
        limits = applied.limit(positions)
        cuts = newest if applied.question.excludes else np.maximum(limits + 1, 0)
        breach = Breach(
            name,
            int(positions[chosen]) if applied.question.needs_own_position else None,
            None if newest[chosen] == NONE else int(newest[chosen]),
            None if applied.question.excludes else int(limits[chosen]),
            applied.grid,
        )
        layer, undoes_a_shift = _at_fault(applied, end, taint, is_wrong)
        breach = replace(breach, layer=layer, undoes_a_shift=undoes_a_shift)
        return Traced(breach, tuple(dict.fromkeys(cuts[[chosen, *spread]].tolist())), wrong.size)
    return None


def lookahead_of(applied: Applied, end: Node, taint: int, own: Numbers) -> int | None:
    """Returns the most that any output reads past its own position; None if none reads the input."""
    assert isinstance(applied.question, MaxLookahead)
    positions, newest = applied.newest_by_position(end.reads.get(taint), own)
    arrived = replace(applied, question=replace(applied.question, budget=0, shared_budget=0)).limit(positions)
    return max((newest - arrived)[newest > NONE].tolist(), default=None)


Test = Callable[[Numbers, Numbers], NDArray[np.bool_]]


def _at_fault(applied: Applied, end: Node, taint: int, is_wrong: Test) -> tuple[Layer, bool]:
    """Walks back through the tensors that break the rule too, and returns the layer at which that begins.

    The flag is False if it begins at the input itself.
    """
    verdicts: dict[Node, bool | None] = {}

    def breaks(node: Node) -> bool | None:
        if node not in verdicts:
            verdicts[node] = _breaks(applied, node, taint, is_wrong)
        return verdicts[node]

    path: list[Node] = []
    current = end.sources[0] if end.sources and not end.computes else end
    while True:
        stretch, ends = _back_to_placed_nodes(current, breaks)
        earlier = next((node for node in ends if breaks(node)), None)
        if earlier is None:
            break
        leading_there = [
            node for node in stretch if node is current or earlier in _back_to_placed_nodes(node, breaks)[1]
        ]
        path, current = [*leading_there, *path], earlier
    if current.sources:
        return _likeliest(stretch, taint).layer(), True
    # The input itself breaks the rule, and nothing mends that. A shortcut is at fault where it joins a sound branch.
    suspects = (
        node
        for node in path
        if _mixes(node, taint) or _has_a_window(node) or False in map(breaks, _tainted(node.sources, taint))
    )
    return next(suspects, next((node for node in path if node.computes), end)).layer(), False


def _tainted(nodes: tuple[Node, ...], taint: int) -> Iterator[Node]:
    return (node for node in nodes if taint in node.reads)


def _back_to_placed_nodes(last: Node, breaks: Callable[[Node], bool | None]) -> tuple[list[Node], list[Node]]:
    """Returns `last` with the nodes before it whose positions are not known, earliest first, and what those read."""
    stretch, ends, seen = [], [], {last}
    pending = [(last, iter(last.sources))]
    while pending:
        source = next(pending[-1][1], None)
        if source is None:
            stretch.append(pending.pop()[0])
        elif source not in seen:
            seen.add(source)
            if breaks(source) is None:
                pending.append((source, iter(source.sources)))
            else:
                ends.append(source)
    return stretch, ends


def _breaks(applied: Applied, node: Node, taint: int, is_wrong: Test) -> bool | None:
    """Whether a tensor inside the network breaks the rule; None if its own positions are not known."""
    if taint not in node.reads:
        return False
    if (reads := node.reads[taint]) is None:
        return None
    own = _inner_positions(applied, reads, node.shape)
    if isinstance(applied.question, Horizon):  # The steps of the horizon may read it, as long as they are cut off.
        last = int(applied.limit(np.array(0)))
        if reads.highest.max() <= last:
            return False
        return (
            None
            if own is None
            else bool(((reads.highest > last) & (applied.question.arrived(own + 1) <= last + 1)).any())
        )
    return None if own is None else bool(is_wrong(*applied.newest_by_position(reads, own)).any())


def _inner_positions(applied: Applied, reads: Reads, shape: tuple[int, ...]) -> Numbers | None:
    """Guesses a tensor's own positions from the dimensions along which its reads differ. Only blame rests on this."""
    varying = [size if size > 1 else 1 for size in reads.highest.shape]
    if applied.question.is_on_grid or prod(varying) == applied.length:
        if prod(varying) != applied.length and len(varying) > len(applied.grid):
            varying = [1] * (len(shape) - len(applied.grid)) + list(shape[-len(applied.grid) :])
        return np.arange(applied.length).reshape(varying) if prod(varying) == applied.length else None
    steps = prod(varying)
    if steps == 1 or steps != max(varying) or (applied.length % steps and steps % applied.length):
        return None
    return np.reshape(-(-np.arange(1, steps + 1) * applied.length // steps) - 1, varying)


def _likeliest(stretch: list[Node], taint: int) -> Node:
    """Picks the first node that mixes positions, or else the last that moves them."""
    moving = [node for node in stretch if _moves(node, taint)]
    return next((node for node in moving if _mixes(node, taint)), (moving or stretch)[-1])


def _has_a_window(node: Node) -> bool:
    return node.computes and node.layer().role in (Role.CONVOLUTION, Role.ATTENTION, Role.RECURRENCE, Role.PRODUCT)


def _mixes(node: Node, taint: int) -> bool:
    return node.computes and node.layer().role in _MIXING_ROLES and _moves(node, taint)


def _moves(node: Node, taint: int) -> bool:
    """Whether the node reads other positions than each of its sources does."""
    reads, sources = node.reads.get(taint), (source.reads[taint] for source in _tainted(node.sources, taint))
    return not any(reads and other and reads.is_like(other) for other in sources)
