"""Runs a generated graph on pushes of any length, and to its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from rfcli.errors import CannotStream, ModelRaised, RfcliError
from rfcli.model.isolation import isolation
from rfcli.network import LengthFunction, aligned, ceil_div
from rfcli.stream.live.eager import Compiled
from rfcli.stream.live.evaluation import NotKept, Push, State
from rfcli.stream.live.nodes import Graph, Node, Pad, Recurrence, Stored
from rfcli.stream.live.offline import Offline
from rfcli.stream.live.step import Step
from rfcli.stream.live.timing import Timing

T = TypeVar("T")
_MOST_PERIODS = 1024
"""A longer push is worked through in pieces, since attention takes memory by the square of their length."""
_MOST_HOPS = 3
"""Up to this many hops, calling the compiled step for each is faster than evaluating the graph once."""
_MOST_ENDINGS = 4
"""The number of graphs for other remainders that a stream keeps."""


@dataclass(frozen=True)
class Generated:
    """A model's graph, and the lengths for which it holds."""

    offline: Offline
    graph: Graph
    recorded: int
    """The length of the shortest record. All lengths here are in samples."""
    cycle: int
    """The graph's lengths hold for inputs that differ from a record by a multiple of this."""
    hop: int
    length_fns: tuple[LengthFunction, ...]
    """How each output's length grows with the input's, as the gate has measured it at every remainder."""
    max_length: int | None = None

    def like_a_record(self, length: int) -> int:
        """Rounds a length up so that it leaves the remainder of the records."""
        return aligned(length, self.recorded, self.cycle)


class Engine:
    """Runs a generated graph. It takes and returns lists of tensors, and trusts their shapes."""

    def __init__(self, generated: Generated) -> None:
        self.generated, self.offline, graph = generated, generated.offline, generated.graph
        self._timing, self._outputs = Timing.for_pushes(graph), list(graph.outputs.values())
        self._per_hop, examples = generated.hop // self.offline.period, self.offline.noise(generated.hop)
        self.step = self._fast = Step(
            Timing.for_steps(graph), self._per_hop, examples, must_count=bool(generated.max_length)
        )
        if (self.step.timing.made, self.step.timing.kept) != (self._timing.made, self._timing.kept):
            self._fast = Step(self._timing, self._per_hop, examples)
        self._endings: dict[int, Graph] = {generated.recorded % generated.cycle: graph}
        self.reset()

    def compiled(self) -> Compiled:
        """Returns the step's function. Also compiles the one for pushes, since a live push has no time for that."""
        if self._fast_from < float("inf"):
            _ = self._fast.function
        return self.step.function

    def reset(self) -> None:
        self.length = 0
        """The samples so far."""
        self._state: State | None = None
        self._packed: Sequence[Tensor] | None = None
        """The state as the compiled step has it, if that ran last."""
        self._waiting: list[Tensor] | None = None
        """The samples that have not been run yet."""
        self._first: list[list[Tensor]] = []
        """The pushes so far, while they are shorter than a record."""
        self._latest: list[Tensor] = []
        self._given = [0] * len(self._outputs)

    @cached_property
    def _fast_from(self) -> float:
        """The number of periods from which on the compiled step gives just what a push would."""
        timing = self._timing
        if any(timing.kept[node] for node in timing.growing):
            return float("inf")
        must_have_begun = (
            node for node in timing.graph.stored if isinstance(node, Recurrence) or node in self._outputs
        )
        return max(timing.settled, *(ceil_div(1 - timing.made[node], node.type.time.rate) for node in must_have_begun))

    def push(self, chunks: list[Tensor], count: int) -> Sequence[Tensor]:
        """Takes `count` samples. If it raises, the state is as it was."""
        periods, hop = self.length // self.offline.period, self.generated.hop
        is_aligned = not count % hop and self._waiting is None and not periods % self._per_hop
        if is_aligned and 0 < count <= _MOST_HOPS * hop and periods >= self._fast_from:
            results = self._stepped(chunks, count)
        else:
            results = self._interpreted(chunks, count)
        if count and self.length < self._short:
            self._first.append([chunk.clone() for chunk in chunks])
            self._given = [given + node.type.steps_in(y) for given, node, y in zip(self._given, self._outputs, results)]
        self.length += count
        # The caller may reuse its tensors. Of a signal, only the shape is needed later.
        self._latest = [
            chunk if dim is not None else chunk.clone() for chunk, dim in zip(chunks, self.offline.time_dims)
        ]
        return results

    @cached_property
    def _short(self) -> int:
        """Below this length, the model may treat its input in ways that no record shows."""
        return max(self.generated.recorded, self._timing.lead * self.offline.period)

    def _current(self) -> State | None:
        if self._packed is None:
            return self._state
        return self._fast.unpacked(self._packed, self.length // self.offline.period)

    def _stepped(self, chunks: list[Tensor], count: int) -> list[Tensor]:
        assert self._state is not None
        state = self._fast.packed(self._state) if self._packed is None else self._packed
        hop, outputs, pieces = self.generated.hop, len(self._outputs), []
        for start in range(0, count, hop):
            results = self._fast.function(*(chunks if count == hop else self.cut(chunks, start, start + hop)), *state)
            pieces.append(results[:outputs])
            state = results[outputs:]
        self._packed = state
        return [node.type.joined(parts) for node, parts in zip(self._outputs, zip(*pieces))]

    def _interpreted(self, chunks: list[Tensor], count: int) -> list[Tensor]:
        period, state = self.offline.period, self._current()
        samples = self._joined([self._waiting, chunks]) if self._waiting else chunks
        start, periods = state.periods if state else 0, (self.length + count) // period
        pieces, done = [[node.type.full(0)] for node in self._outputs], start
        while done < periods >= self._timing.lead:
            stop = min(periods, max(done + _MOST_PERIODS, self._timing.lead))
            given = self.cut(samples, (done - start) * period, (stop - start) * period)
            push = Push(self._timing, state, stop, dict(zip(self._timing.graph.inputs, given)))
            for collected, node in zip(pieces, self._outputs):
                collected.append(push.new[node])
            state, done = push.after, stop
        rest = self.cut(samples, (done - start) * period, self.length + count - start * period)
        self._waiting = [tensor.clone() for tensor in rest] if done * period < self.length + count else None
        self._state, self._packed = state, None
        return [node.type.joined(collected) for collected, node in zip(pieces, self._outputs)]

    def cut(self, tensors: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        dims = zip(tensors, self.offline.time_dims)
        return [tensor if dim is None else tensor.narrow(dim, start, stop - start) for tensor, dim in dims]

    def _joined(self, pushes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Joins the signals of several pushes. A further input keeps its latest value."""
        return [
            parts[-1] if dim is None else torch.cat(parts, dim) for *parts, dim in zip(*pushes, self.offline.time_dims)
        ]

    def flush(self) -> list[Tensor]:
        """Returns the rest of the outputs, and starts anew. If it raises, the state is as it was."""
        try:
            if not self.length:
                results = [node.type.full(0) for node in self._outputs]
            else:
                results = self._rest_offline() if self.length < self._short else self._rest()
        except (ModelRaised, CannotStream, NotKept) as error:
            why = f": {error}" if isinstance(error, RfcliError) else ""
            problem = f"the stream cannot end after {self.length:,} steps{why}"
            raise RfcliError(f"{problem}. Push more, such as zeros up to a whole hop, or call reset()") from None
        self.reset()
        return results

    @property
    def runs_the_model_to_end(self) -> bool:
        """Whether a flush now would run the offline model."""
        is_known = self.length >= self._short and self.length % self.generated.cycle in self._endings
        return bool(self.length) and not is_known

    def _rest_offline(self) -> list[Tensor]:
        with isolation(self.offline.loaded_model.name):
            results = self.offline.results(self._joined(self._first)).values()
        ends = zip(self._outputs, results, self._given)
        return [node.type.cut(whole, min(given, end := node.type.steps_in(whole)), end) for node, whole, given in ends]

    def _rest(self) -> list[Tensor]:
        """Runs the end in the graph of this remainder, since the model may pad and crop by it."""
        graph, state = self._ending(self.length % self.generated.cycle), self._current()
        assert state is not None
        pairs = list(zip(self.generated.graph.stateful, graph.stateful))

        def moved(by_node: dict[Node, T]) -> dict[Node, T]:
            return {new: by_node[old] for old, new in pairs if old in by_node}

        timing = Timing(graph, moved(self._timing.made), moved(self._timing.kept))
        state = State(state.periods, moved(state.caches), moved(state.carried))
        inputs: dict[Node, Tensor] = dict(zip(graph.inputs, self._waiting or self.cut(self._latest, 0, 0)))
        push = Push(timing, state, state.periods, inputs, is_last=True)
        return [push.new[node].clone() for node in graph.outputs.values()]

    def _ending(self, remainder: int) -> Graph:
        generated = self.generated
        if remainder not in self._endings:
            length = aligned(generated.recorded, remainder, generated.cycle)
            with isolation(self.offline.loaded_model.name):
                graph = self.offline.graph([length, length + generated.cycle])
            if list(map(_outline, graph.stateful)) != list(map(_outline, generated.graph.stateful)):
                raise CannotStream("at this length, the model runs other operators, or pads its start differently")
            self._endings = dict([*self._endings.items()][:_MOST_ENDINGS]) | {remainder: graph}
        return self._endings[remainder]


def _outline(node: Node) -> object:
    """Returns what must be the same in the graphs of all remainders: a node's operator, and where its sources start."""
    starts = []
    for source, _ in node.links():
        start = 0
        while isinstance(source, Pad):
            start, source = start + source.left, source.source
        starts += [start] * source.flows
    return None if isinstance(node, Stored) else (node.origin.layer, node.origin.operator), starts
