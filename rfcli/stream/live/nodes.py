"""The nodes of a stream's graph. Each computes any span of its steps from spans of its sources.

A *stored* node makes its new steps once in each hop, and keeps as many old ones as its readers need. Any other node is
computed when it is read: padding, positions, and the time-by-time tensors inside attention.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rfcli.stream.live.record import Origin
from rfcli.stream.live.spans import Blocks, Span, Spans, TensorType, Time

if TYPE_CHECKING:
    from rfcli.stream.live.evaluation import Evaluation


_STEP_BY_STEP = Blocks()


@dataclass(frozen=True)
class Read:
    """How a node reads one of its sources."""

    source: "Node"
    blocks: Blocks = _STEP_BY_STEP
    along: tuple[int, ...] = (0, 1)
    """For each time of the source, the index of the reader's span that it follows."""

    def spans(self, spans: Spans) -> Spans:
        return tuple(self.blocks.read_by(spans[index]) for index in self.along[: len(self.source.type.times)])


@dataclass(eq=False, repr=False)
class Node:
    type: TensorType
    origin: Origin
    reads: tuple[Read, ...] = ()
    is_variable: bool = field(init=False)
    """Whether it depends on an input."""
    flows: bool = field(init=False)
    """Whether it is stored, or depends on a node that is. If not, it can be computed at any position."""

    def __post_init__(self) -> None:
        self.is_variable = any(read.source.is_variable for read in self.reads)
        self.flows = any(read.source.flows for read in self.reads)

    @cached_property
    def is_stored(self) -> bool:
        return self.flows and len(self.type.times) == 1

    def links(self) -> Iterator[tuple["Node", Blocks]]:
        """Yields the sources with one time dimension on which the node has to wait, each with how it reads them."""
        return ((read.source, read.blocks) for read in self.reads if len(read.source.type.times) == 1)

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        raise NotImplementedError

    def _operands(self, evaluation: "Evaluation", spans: Spans) -> list[Tensor]:
        return [evaluation.read(read.source, read.spans(spans)) for read in self.reads]


@dataclass(eq=False, repr=False)
class Input(Node):
    """A signal, or without a time dimension, a further input."""

    def __post_init__(self) -> None:
        self.is_variable, self.flows = True, bool(self.type.times)

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return evaluation.inputs[self]


@dataclass(eq=False, repr=False, kw_only=True)
class Constant(Node):
    """A tensor that is the same at every step."""

    value: Tensor

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return self.value.expand(self.type.sized(*(span.size for span in spans)))


@dataclass(eq=False, repr=False)
class Positions(Node):
    """The numbers 0, 1, 2 and so on."""

    @classmethod
    def of(cls, time: Time, device: torch.device, origin: Origin) -> "Positions":
        return cls(TensorType((1,), torch.int64, device, (Time(0, time.rate, time.offset),)), origin)

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        positions = evaluation.positions(self.type, spans[0])
        # Steps before the start are thrown away, but must not fall outside a table.
        return positions.clamp(min=0) if spans[0].start < 0 else positions


@dataclass(eq=False, repr=False)
class Started(Positions):
    """Flags that are false before the start of the stream. Empty if the whole span lies after it."""

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        if spans[0].start >= 0:
            return torch.empty(0, dtype=torch.bool)
        return evaluation.has_reached(self.type, spans[0], 0)


@dataclass(eq=False, repr=False, kw_only=True)
class Blockwise(Node):
    """An operator whose outputs each read a fixed window, or one step. Its sources are never read beyond their ends."""

    function: Callable[..., Tensor]
    """Takes the number of steps to make in each time dimension, then a tensor for each read."""
    block: int = 1

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        if self.block == 1:
            return self.function([span.size for span in spans], *self._operands(evaluation, spans))
        whole = Blocks(self.block).whole(spans[0])
        result = self.function([whole.size], *self._operands(evaluation, (whole,)))
        return self.type.cut(result, spans[0].start - whole.start, spans[0].stop - whole.start)


@dataclass(eq=False, repr=False)
class Stored(Node):
    """The steps of its source, in a cache that no other reader shares."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.flows = True

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return evaluation.read(self.reads[0].source, spans)


class Copies(NamedTuple):
    """Padding that copies the steps at these positions. At the end they are negative, and count from there."""

    positions: tuple[int, ...]


Fill = float | Copies | Node
"""Padding: a number, copies of the source's steps, or a node without time that holds all of its steps."""


@dataclass(eq=False, repr=False, kw_only=True)
class Pad(Node):
    """Its first source, with `left` steps put in front and the end padded to its own length. Either may be a crop."""

    left: int
    fills: tuple[Fill, Fill] = (0, 0)

    @property
    def source(self) -> Node:
        return self.reads[0].source

    @cached_property
    def is_stored(self) -> bool:
        return False

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return evaluation.padded(self, spans[0])


@dataclass(eq=False, repr=False, kw_only=True)
class Recurrence(Node):
    """An operator that carries a state from step to step. Its last `states` reads give the state at the start."""

    function: Callable[..., tuple[Tensor, list[Tensor]]]
    """Takes the number of steps, the state, then a tensor for each other read. Returns the steps and the new state."""
    states: int
    counts_turns: bool = False
    """Whether it is a loop with a number that rises in each turn. Only a run shows how far that goes on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.flows = True

    @property
    def starts_from(self) -> list[Node]:
        return [read.source for read in self.reads[len(self.reads) - self.states :]]

    def initial(self, evaluation: "Evaluation") -> list[Tensor]:
        return [evaluation.read(source, ()) for source in self.starts_from]

    def advance(self, evaluation: "Evaluation", span: Span, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        reads = self.reads[: len(self.reads) - self.states]
        return self.function(span.size, state, *(evaluation.read(read.source, read.spans((span,))) for read in reads))

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return evaluation.advanced(self, spans[0])


@dataclass(eq=False, repr=False, kw_only=True)
class FirstSteps(Node):
    """A few steps from the start of its source, held for the rest of the stream. It has no time dimension itself."""

    span: Span

    def __post_init__(self) -> None:
        self.is_variable, self.flows = True, False

    @property
    def source(self) -> Node:
        return self.reads[0].source

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        return evaluation.held(self)


@dataclass(eq=False, repr=False, kw_only=True)
class Attention(Node):
    """An operator that sums over keys. Its reads follow two spans: that of its queries, then that of their keys."""

    function: Callable[..., Tensor]
    """Takes the numbers of queries and of keys, then a tensor for each read."""
    keys: Time
    band: Blocks
    """The keys that the queries read."""
    reads_all_past: bool
    """If set, only the end of `band` counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.flows = True

    @cached_property
    def sources(self) -> tuple[list[Node], list[Node]]:
        """The nodes with one time dimension that it reads at its queries, and those that it reads at their keys."""
        found: tuple[dict[Node, None], dict[Node, None]] = ({}, {})
        pending, seen = [(read, (0, 1)) for read in self.reads], set()
        while pending:
            read, roles = pending.pop()
            source = read.source
            roles = tuple(roles[index] for index in read.along[: len(source.type.times)])  # type: ignore[assignment]
            if len(source.type.times) == 1:
                found[roles[0]][source] = None
            elif source.type.times and (source, roles) not in seen:
                seen.add((source, roles))
                pending += [(inner, roles) for inner in source.reads]
        return list(found[0]), list(found[1])

    def links(self) -> Iterator[tuple[Node, Blocks]]:
        yield from ((source, Blocks()) for source in self.sources[0])
        yield from ((source, self.band) for source in self.sources[1])

    def compute(self, evaluation: "Evaluation", spans: Spans) -> Tensor:
        both = (spans[0], evaluation.keys_of(self, spans[0]))
        return self.function([span.size for span in both], *self._operands(evaluation, both))


@dataclass(frozen=True)
class Graph:
    """The nodes that lead from the inputs to the outputs, each after its sources."""

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    outputs: dict[str, Node]
    longest: int | None = None
    """The input length beyond which the model is known to do other work."""
    thresholds: tuple[int, ...] = ()
    """Lengths beyond which it may. Its Python code compares a size with them."""

    @cached_property
    def stored(self) -> list[Node]:
        return [node for node in self.nodes if node.is_stored]

    @cached_property
    def attending_to_all(self) -> list[Attention]:
        """The attention that reads all the past, so that the cache of its keys grows."""
        return [node for node in self.nodes if isinstance(node, Attention) and node.reads_all_past]

    @cached_property
    def stateful(self) -> list[Node]:
        """The nodes that may hold something between two hops."""
        return [node for node in self.nodes if node.is_stored or isinstance(node, FirstSteps)]
