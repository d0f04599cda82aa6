"""Any operator without a rule. It runs on the new steps alone, once a trial has shown that this gives the same."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations, product
from math import gcd, prod

import torch
from torch import Tensor

from rfcli.model.operators import tags_of
from rfcli.stream.live.evaluation import Evaluation
from rfcli.stream.live.nodes import Blockwise, Constant, Copies, Node, Pad, Read
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.record import Value, instances
from rfcli.stream.live.rules.building import NO_RULE, padded, stored
from rfcli.stream.live.spans import Blocks, Span, Spans, TensorType

_TRIED_BLOCKS = ((1, 3), (2, 5))
"""The blocks that a trial computes, in the first and in the second time dimension."""
_MOVES = ("reshape", "transpose", "permute", "squeeze", "unsqueeze")
_TOLERANCE = 1e-2
"""Of the largest result. An operator that mixes steps of noise is off by far more."""


def stepwise(operation: Operation) -> Node:
    timed, times = [operand for operand in operation.operands if operand.type.times], operation.type.times
    if timed and not times:
        raise operation.refusal("makes one result of all the steps")
    if not times:
        reads = tuple(map(Read, operation.operands))
        return Blockwise(operation.type, operation.origin, reads, function=operation.function())
    if len(times) > 2 or any(len(operand.type.times) > len(times) for operand in timed):
        raise operation.refusal(NO_RULE)
    candidates = _along_one_time(operation, timed) if len(times) == 1 else _along_two_times(operation, timed)
    is_pointwise = "pointwise" in tags_of(operation.calls[0].func) and len(times) == 1
    trial = None if is_pointwise else _Trial(operation)
    for node in candidates:
        if trial is None or trial.confirms(node):
            return _before_the_padding(operation, node) if len(times) == 1 else with_own_caches(node)
    raise operation.refusal(NO_RULE)


def _before_the_padding(operation: Operation, node: Blockwise) -> Node:
    """Moves an operator ahead of padding that it would only pass on, so that it need not wait for the padding."""
    pad, time = node.reads[0].source if len(node.reads) == 1 else None, node.type.time
    if not isinstance(pad, Pad) or pad.left <= 0 or node.reads[0].blocks != Blocks() or time.outer > 1:
        return node
    right = time.offset - pad.source.type.time.offset - pad.left
    fills = pad.fills[: 1 + (right > 0)]
    if not all(isinstance(fill, Copies) or (operation.name in _MOVES and not isinstance(fill, Node)) for fill in fills):
        return node
    type = node.type.with_time(offset=pad.source.type.time.offset)
    moved = Blockwise(type, node.origin, (Read(pad.source),), function=node.function)
    return padded(moved, pad.left, time.offset, pad.fills)


def with_own_caches(node: Node) -> Node:
    """Makes a node inside attention read stored copies of its flowing sources, so that keys can be kept apart."""
    node.reads = tuple(
        replace(read, source=stored(read.source)) if read.source.flows and len(read.source.type.times) == 1 else read
        for read in node.reads
    )
    return node


def _along_one_time(operation: Operation, timed: list[Node]) -> Iterator[Blockwise]:
    """Yields the operator as a node, for each way in which time may be folded into its dimension."""
    whole = operation.type.time
    outers = [operand.type.time.outer for operand in timed]
    if operation.name == "reshape":
        source = timed[0].type
        outers.insert(0, prod(source.shape[: source.time.dim]) * outers[0] // prod(operation.type.shape[: whole.dim]))
    for outer in dict.fromkeys([*outers, 1, *(whole.rate // operand.type.time.rate for operand in timed)]):
        if not outer or whole.rate % outer or whole.offset % outer:
            continue
        folded = operation.folded(outer)
        time = folded.type.time
        count = gcd(time.rate, *(operand.type.time.rate for operand in timed))
        block, reads = time.rate // count, []
        for operand in operation.operands:
            inputs = operand.type.time.rate // count if operand in timed else 1
            reads.append(Read(operand, Blocks(block, inputs, inputs)))
        end = Span(time.offset - 1, time.offset)
        if all(read.spans((end,))[0].stop <= read.source.type.time.offset for read in reads if read.source in timed):
            yield Blockwise(folded.type, operation.origin, tuple(reads), function=_function(folded), block=block)


def _along_two_times(operation: Operation, timed: list[Node]) -> Iterator[Blockwise]:
    """Yields the operator as a node, for each way to match its operands' time dimensions with its own."""
    lengths = [(time.rate, time.offset, 1) for time in operation.type.times]

    def matches(operand: Node) -> list[Read]:
        wanted = [(time.rate, time.offset, time.outer) for time in operand.type.times]
        orders = permutations(range(2), len(wanted))
        return [Read(operand, along=order) for order in orders if [lengths[index] for index in order] == wanted]

    for reads in product(*map(matches, operation.operands)):
        yield Blockwise(operation.type, operation.origin, reads, function=_function(operation))


def _function(operation: Operation) -> Callable[..., Tensor]:
    if operation.name == "view_as_complex":  # A stream's tensors need not lie in memory as the model's do.
        return lambda steps, pairs: torch.complex(pairs.select(-1, 0), pairs.select(-1, 1))
    # A reshape gets all its sizes, since a span that grows needs the one -1 for itself.
    return operation.function(shape=operation.sizes) if operation.name == "reshape" else operation.function()


class _Trial(Evaluation):
    """Runs an operator on all of its operands, which are noise, and then on a few steps from their middle."""

    def __init__(self, operation: Operation) -> None:
        super().__init__()
        values, generator = instances(operation.calls[0].args, Value), torch.Generator().manual_seed(0)
        arguments = instances(operation.args, (Node, Tensor))
        pairs = ((node, value) for node, value in zip(arguments, values) if isinstance(node, Node))
        self._operands = {
            node: node.value.expand(value.shape) if isinstance(node, Constant) else _noise_like(value, generator)
            for node, value in pairs
        }
        self._operation = operation

    def read(self, node: Node, spans: Spans) -> Tensor:
        return _cut(node.type, self._operands[node], spans)

    def confirms(self, node: Blockwise) -> bool:
        lengths = [time.length(self._operation.periods[0]) for time in node.type.times]
        spans = tuple(Span(start * node.block, stop * node.block) for start, stop in _TRIED_BLOCKS[: len(lengths)])
        try:
            whole = node.function(lengths, *(self._operands[operand] for operand in self._operation.operands))
            expected, piece = _cut(node.type, whole, spans), node.compute(self, spans)
        except (RuntimeError, IndexError, ValueError):
            return False
        if piece.shape != expected.shape or not (piece.is_floating_point() or piece.is_complex()):
            return piece.equal(expected)
        largest = float(expected.abs().nan_to_num(0, 0, 0).max()) if expected.numel() else 0
        return torch.allclose(piece, expected, 0, _TOLERANCE * largest, equal_nan=True)


def _noise_like(value: Value, generator: torch.Generator) -> Tensor:
    """Integers may be indices, so they are only shuffled."""
    example, shape = value.tensor, value.shape
    if example.is_floating_point() or example.is_complex():
        return torch.randn(shape, generator=generator, dtype=example.dtype).to(example.device)
    return example.flatten()[torch.randperm(example.numel(), generator=generator)].reshape(shape)


def _cut(type: TensorType, tensor: Tensor, spans: Spans) -> Tensor:
    for time, span in zip(type.times, spans):
        tensor = type.cut(tensor, span.start, span.stop, time)
    return tensor
