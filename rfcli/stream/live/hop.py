"""Evaluates one hop of a graph in a way that is the same for every hop, so that it can be recorded once.

Spans are those of the first hop. A counter in the state says how far they have moved on, and masks that depend on it
take the place of the special cases at the start.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from rfcli.network import ceil_div
from rfcli.stream.live.evaluation import Evaluation, Push, State
from rfcli.stream.live.nodes import Attention, Copies, FirstSteps, Node, Pad, Recurrence
from rfcli.stream.live.spans import Span, Spans, TensorType
from rfcli.stream.live.timing import Timing, first_key, zero_padded

_LATER_HOPS = (1, 2, 61)
"""A mask that is the same this many hops later is taken to slide with the stream."""
_ROUND_NUMBER = 2**17 * 3**3 * 5**5 * 7**2
"""It must also be the same at this position, where blocks of any usual size have a border."""


class Hop(Evaluation):
    """Takes a state that starts as zeros, and `periods` of input, to the next state."""

    def __init__(
        self, timing: Timing, periods: int, state: State, counter: Tensor, inputs: Mapping[Node, Tensor]
    ) -> None:
        """`counter` holds the periods so far. A cache that grows is given as it is in the first hop: empty."""
        super().__init__(inputs)
        self._timing, self._periods, self._before = timing, periods, state
        self._counter, self.reads_counter = counter, False
        self.after = State()
        self.new: dict[Node, Tensor] = {}
        self._go_through(timing.graph)

    @cached_property
    def counter(self) -> Tensor:
        """The periods so far. The length of a growing cache tells them too, in a way that `rfcli check` can follow."""
        if not self._timing.growing:
            self.reads_counter = True
            return self._counter
        node = self._timing.growing[0]
        steps = _ones_along(node, self._before.caches[node]).sum(0, keepdim=True)
        return steps if node.type.time.rate == 1 else steps // node.type.time.rate

    @cached_property
    def _start(self) -> State:
        """The state before any input. It holds what the nodes that are ahead have made of their padding."""
        return Push(self._timing, None, 0, self.inputs).after

    def _store(self, node: Node) -> None:
        timing, kept = self._timing, self._timing.kept[node]
        span = Span(timing.made[node], timing.made_after(node, self._periods))
        new = node.compute(self, (span,))
        if node in timing.zeroed:
            new = self._after(node.type, span, 0, new, new.new_zeros(()))
        self.new[node], steps = new, new
        if node in timing.growing:
            steps = self.after.caches[node] = node.type.joined([self._before.caches[node], new])
            if kept:  # The steps before the first hop's are the same in every stream.
                first = self._start.caches[node]
                count = node.type.steps_in(first)
                steps = node.type.joined([node.type.cut(first, count - kept, count), steps])
        elif kept:
            cache = self._before.caches[node]
            if span.start > 0:
                cache = torch.where(self.counter > 0, cache, self._start.caches[node])
            steps = node.type.joined([cache, new])
            self.after.caches[node] = node.type.cut(steps, span.size, span.size + kept)
        self._steps[node] = span.start - kept, steps
        self._results[node, (span,)] = new

    def _cut(self, node: Node, span: Span) -> Tensor:
        if node not in self._timing.growing:
            return super()._cut(node, span)
        first, steps = self._steps[node]
        end = first + node.type.steps_in(steps)
        start = span.start - (first if span.grows_with else end)
        if not start and span.stop == end:
            return steps
        return steps[(slice(None),) * node.type.time.dim + (slice(start, span.stop - end or None),)]

    def _computed(self, node: Node, spans: Spans) -> Tensor:
        is_mask = len(spans) > 1 and not (node.flows or node.is_variable or any(span.grows_with for span in spans))
        tile = self._sliding(node, spans) if is_mask else None
        return super()._computed(node, spans) if tile is None else tile

    def _sliding(self, node: Node, spans: Spans) -> Tensor | None:
        """Returns a function of two positions as a constant, if it is the same in every hop."""
        advances = [time.rate * self._periods for time in node.type.times]
        first = max(0, *(ceil_div(-span.start, advance) for span, advance in zip(spans, advances)))

        def in_hop(hop: int) -> Tensor:
            moved = (Span(span.start + hop * by, span.stop + hop * by) for span, by in zip(spans, advances))
            return Evaluation().read(node, tuple(moved))

        try:
            tile = in_hop(first)
        except (IndexError, RuntimeError):  # A table ends before that.
            return None
        around_a_border = [(_ROUND_NUMBER - spans[0].start) // advances[0] + hop for hop in (-1, 0, 1)]
        for hop in (*(first + later for later in _LATER_HOPS), *around_a_border):
            with suppress(IndexError, RuntimeError):  # The stream ends before that too.
                if not tile.equal(in_hop(hop)):
                    return None
        return tile

    def positions(self, type: TensorType, span: Span) -> Tensor:
        if span.grows_with:
            return _ones_along(span.grows_with, self.read(span.grows_with, (span,))).cumsum(0) + (span.start - 1)
        moved = self.counter if type.time.rate == 1 else self.counter * type.time.rate
        return moved if (span.start, span.stop) == (0, 1) else moved + super().positions(type, span)

    def has_reached(self, type: TensorType, span: Span, position: int) -> Tensor:
        if span.grows_with:
            return super().has_reached(type, span, position)
        return self.counter >= -((super().positions(type, span) - position) // type.time.rate)

    def _after(self, type: TensorType, span: Span, position: int, steps: Tensor, before: Tensor) -> Tensor:
        """Returns `steps` from `position` on, and `before` until then."""
        return torch.where(type.along_time(self.has_reached(type, span, position)), steps, before)

    def padded(self, pad: Pad, span: Span) -> Tensor:
        fill, read = pad.fills[0], pad.reads[0].spans((span,))
        if pad.left <= 0 or span.start >= pad.left:
            return self.read(pad.source, read)
        if isinstance(fill, Copies) and self._timing.is_exact(pad):
            return self._with_copies(pad, fill, span)
        steps = self.read(pad.source, read)
        if zero_padded(pad):
            return steps
        if isinstance(fill, Node):
            index = self.positions(pad.type, span).clamp(0, pad.left - 1)
            return self._after(
                pad.type, span, pad.left, steps, self.read(fill, ()).index_select(pad.type.time.dim, index)
            )
        return self._after(pad.type, span, pad.left, steps, steps.new_full((), 0 if isinstance(fill, Copies) else fill))

    def _with_copies(self, pad: Pad, fill: Copies, span: Span) -> Tensor:
        """Looks the padding up among the source's steps at hand, by a table with one row for each count."""
        at_hand, rate = (
            Span(span.start - pad.left, self._timing.made_after(pad.source, self._periods)),
            pad.type.time.rate,
        )
        last = ceil_div(pad.left - span.start, rate)
        moved = torch.arange(last + 1)[:, None] * rate
        positions = moved + torch.arange(span.start, span.stop)
        copied = torch.tensor(fill.positions)[positions.clamp(0, pad.left - 1)]
        sources = torch.where(positions < pad.left, copied, positions - pad.left)
        table = (sources - moved - at_hand.start).clamp(0, at_hand.size - 1).to(pad.type.device)
        return self.read(pad.source, (at_hand,)).index_select(pad.type.time.dim, self._row_of(table))

    def _row_of(self, table: Tensor) -> Tensor:
        """Returns the table's row for the count so far. The last row serves from there on."""
        return table.index_select(0, self.counter.clamp(max=len(table) - 1)).reshape(-1)

    def advanced(self, recurrence: Recurrence, span: Span) -> Tensor:
        state, pieces = self._before.carried.get(recurrence, []), []
        # The first real step must start from the initial state, also if it lies in the middle of a hop.
        split = span.start + max(0, -span.start) % span.size
        if split > span.start:
            steps, state = recurrence.advance(self, Span(span.start, split), state)
            pieces.append(steps)
        initial = self._start.carried[recurrence] if span.start > 0 else recurrence.initial(self)
        is_variable = any(source.is_variable for source in recurrence.starts_from)
        if state and (span.start or is_variable or any(tensor.any() for tensor in initial)):
            has_begun = self.has_reached(recurrence.type, Span(split, split + 1), max(0, span.start) + 1)
            state = [torch.where(has_begun.reshape(()), now, first) for now, first in zip(state, initial)]
        steps, self.after.carried[recurrence] = recurrence.advance(self, Span(split, span.stop), state)
        return recurrence.type.joined([*pieces, steps])

    def held(self, first: FirstSteps) -> Tensor:
        before = (self._timing.known_after(first) - 1) // self._periods * self._periods
        moved = before * first.source.type.time.rate
        steps = self.read(first.source, (Span(first.span.start - moved, first.span.stop - moved),))
        # A table with a row for each count, as for padding, tells `rfcli check` that this happens only at the start.
        count, type = first.span.size, first.source.type
        table = torch.arange(count, device=type.device) + count * (torch.arange(before + 2) > before)[:, None].to(
            type.device
        )
        both = type.joined([steps, self._before.carried[first][0]])
        self.after.carried[first] = [both.index_select(type.time.dim, self._row_of(table))]
        return self.after.carried[first][0]

    def keys_of(self, attention: Attention, queries: Span) -> Span:
        band = attention.band.read_by(queries)
        if not attention.reads_all_past:
            return band
        cache = next(key for key in attention.sources[1] if key.is_stored)
        return Span(first_key(attention, queries.start), band.stop, cache)


def _ones_along(node: Node, steps: Tensor) -> Tensor:
    """Returns a vector with a 1 for each step, by operators that hold for any number of steps."""
    first_of_each = tuple(slice(None) if dim == node.type.time.dim else 0 for dim in range(steps.dim()))
    return torch.ones_like(steps[first_of_each], dtype=torch.int64)
