"""Evaluates a graph at known positions, as a push and a flush do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rfcli.model.places import first_line
from rfcli.stream.live.nodes import Attention, Copies, Fill, FirstSteps, Graph, Node, Pad, Recurrence
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.spans import Span, Spans, TensorType
from rfcli.stream.live.timing import Timing


class NotKept(Exception):
    """A node was asked for steps that it has not made, or no longer holds."""


@dataclass
class State:
    """What a stream holds between two pushes."""

    periods: int = 0
    """The length of the input so far."""
    caches: dict[Node, Tensor] = field(default_factory=dict)
    """The newest steps of each node that keeps any. Those before the start are zeros."""
    carried: dict[Node, list[Tensor]] = field(default_factory=dict)
    """The state of each recurrence, and the first steps that are held."""


class Evaluation:
    """Computes the nodes that are not stored, each span once. Subclasses add the stored ones."""

    def __init__(self, inputs: Mapping[Node, Tensor] | None = None) -> None:
        self.inputs = inputs or {}
        self._results: dict[tuple[Node, Spans], Tensor] = {}
        self._steps: dict[Node, tuple[int, Tensor]] = {}
        """For each stored node, the position of the first step at hand, and those steps."""

    def read(self, node: Node, spans: Spans) -> Tensor:
        if (node, spans) not in self._results:
            self._results[node, spans] = self._cut(node, spans[0]) if node.is_stored else self._computed(node, spans)
        return self._results[node, spans]

    def _go_through(self, graph: Graph) -> None:
        for node in graph.nodes:
            try:
                if node.is_stored:
                    self._store(node)
                elif not node.type.times:  # In order, so that a deep network for a further input needs no recursion.
                    self.read(node, ())
            except (RuntimeError, IndexError) as error:
                raise refusal(node.origin, f"fails in the stream, with {first_line(error)}") from error

    def _store(self, node: Node) -> None:
        raise NotImplementedError

    def _computed(self, node: Node, spans: Spans) -> Tensor:
        return node.compute(self, spans)

    def _cut(self, node: Node, span: Span) -> Tensor:
        first, steps = self._steps[node]
        if span.start < first or span.stop > first + node.type.steps_in(steps):
            raise NotKept
        return node.type.cut(steps, span.start - first, span.stop - first)

    def positions(self, type: TensorType, span: Span) -> Tensor:
        return torch.arange(span.start, span.stop, device=type.device)

    def has_reached(self, type: TensorType, span: Span, position: int) -> Tensor:
        """Returns, for each step of the span, whether it lies at `position` or later."""
        return self.positions(type, span) >= position

    def _end_of(self, node: Node) -> int | None:
        """Returns the node's offline length, once the input has ended."""
        return None

    def padded(self, pad: Pad, span: Span) -> Tensor:
        length = self._end_of(pad.source)
        start, stop = span.start - pad.left, span.stop - pad.left
        end = stop if length is None else length
        pieces = []
        if start < 0:
            pieces.append(self._filled(pad, pad.fills[0], Span(span.start, min(span.stop, pad.left)), 0))
        if max(start, 0) < min(stop, end):
            pieces.append(self.read(pad.source, (Span(max(start, 0), min(stop, end)),)))
        if stop > max(end, 0):
            pieces.append(self._filled(pad, pad.fills[1], Span(max(start - end, 0), stop - end), end))
        return pad.type.joined(pieces)

    def _filled(self, pad: Pad, fill: Fill, span: Span, border: int) -> Tensor:
        """Returns a span of the padding at one border of the source."""
        if isinstance(fill, Node):
            return pad.type.cut(self.read(fill, ()), span.start, span.stop)
        if not isinstance(fill, Copies):
            return pad.type.full(span.size, fill)
        copied = [border + position for position in fill.positions[span.start : span.stop]]
        if min(copied) < 0:
            raise NotKept
        steps = self.read(pad.source, (Span(min(copied), max(copied) + 1),))
        return steps.index_select(pad.type.time.dim, torch.tensor(copied, device=steps.device) - min(copied))

    def advanced(self, recurrence: Recurrence, span: Span) -> Tensor:
        raise NotImplementedError

    def held(self, first: FirstSteps) -> Tensor:
        raise NotImplementedError

    def keys_of(self, attention: Attention, queries: Span) -> Span:
        raise NotImplementedError


class Push(Evaluation):
    """Takes a stream from one state to that after `periods` of input, and makes all the steps that it can."""

    def __init__(
        self,
        timing: Timing,
        before: State | None,
        periods: int,
        inputs: Mapping[Node, Tensor],
        *,
        is_last: bool = False,
    ) -> None:
        """`before` is None at the start. With `is_last`, each node goes on to its offline length."""
        super().__init__(inputs)
        self._timing, self._before, self._is_last = timing, before, is_last
        self.after = State(periods, carried=dict(before.carried) if before else {})
        self.new: dict[Node, Tensor] = {}
        self._go_through(timing.graph)

    def _store(self, node: Node) -> None:
        timing, before, kept = self._timing, self._before, self._timing.kept[node]
        start = timing.made_after(node, before.periods) if before else min(0, timing.made[node])
        stop = timing.made_after(node, self.after.periods)
        if self._is_last:
            stop = node.type.time.length(self.after.periods)
            if stop < start:
                raise NotKept
        first_real = min(max(start, 0), stop)
        self.new[node] = node.compute(self, (Span(first_real, stop),)) if first_real < stop else node.type.full(0)
        pieces = [before.caches[node]] if before and node in before.caches else []
        if blank := first_real - start + (0 if pieces else kept):
            pieces.append(node.type.full(blank))
        steps = node.type.joined([*pieces, self.new[node]])
        count = node.type.steps_in(steps)
        self._steps[node] = stop - count, steps
        self._results[node, (Span(first_real, stop),)] = self.new[node]
        if node in timing.growing:
            self.after.caches[node] = steps if pieces else steps.clone()
        elif kept:  # A view would keep the whole chunk alive.
            self.after.caches[node] = node.type.cut(steps, count - kept, count).clone()

    def _end_of(self, node: Node) -> int | None:
        return node.type.time.length(self.after.periods) if self._is_last else None

    def _filled(self, pad: Pad, fill: Fill, span: Span, border: int) -> Tensor:
        is_unknown = isinstance(fill, Copies) and not self.after.periods  # The initial state of a step asks this.
        return super()._filled(pad, 0 if is_unknown else fill, span, border)

    def advanced(self, recurrence: Recurrence, span: Span) -> Tensor:
        state = self.after.carried.get(recurrence) or recurrence.initial(self)
        steps, state = recurrence.advance(self, span, state)
        self.after.carried[recurrence] = [tensor.clone() for tensor in state]
        return steps

    def held(self, first: FirstSteps) -> Tensor:
        if not self.after.periods:
            return first.source.type.full(first.span.size)
        if not self._before:
            self.after.carried[first] = [self.read(first.source, (first.span,)).clone()]
        return self.after.carried[first][0]

    def keys_of(self, attention: Attention, queries: Span) -> Span:
        band = attention.band.read_by(queries)
        stop = min(band.stop, attention.keys.length(self.after.periods)) if self._is_last else band.stop
        return Span(0 if attention.reads_all_past else max(0, band.start), max(0, stop))
