"""The rules for operators that carry a state along time: RNNs, running sums, and loops that are written in Python."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from rfcli.stream.live.loops import Item, Loop
from rfcli.stream.live.nodes import Node, Read, Recurrence
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.rules.borders import fill_of
from rfcli.stream.live.rules.building import NO_RULE, mapped, padded, plain_time, window_of
from rfcli.stream.live.rules.positions import from_values
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks, TensorType

_RUNNING: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], float]] = {
    "cumsum": (torch.add, 0),
    "cumprod": (torch.mul, 1),
    "cummax": (torch.maximum, -inf),
    "cummin": (torch.minimum, inf),
    "logcumsumexp": (torch.logaddexp, -inf),
}
"""For each running operator, how it joins two results, and the value that changes nothing."""
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


@rule("gru", "lstm", "rnn_tanh", "rnn_relu")
def rnn(operation: Operation) -> Node | None:
    args = operation.args
    if "input" not in args or not operation.runs_along("input", int(args["batch_first"])):
        return None
    if args["bidirectional"] or operation.results[0].index:
        raise operation.refusal(
            "runs backwards in time" if args["bidirectional"] else "gives its state after the last step"
        )
    plain_time(operation, args["input"])
    is_lstm, func = operation.name == "lstm", operation.calls[0].func
    initial = [operation.node(state) for state in (args["hx"] if is_lstm else [args["hx"]])]
    options = [args[name] for name in list(args)[2:]]
    if any(isinstance(weight, Node) for weight in args["params"]) or any(state.type.times for state in initial):
        raise operation.refusal(NO_RULE)

    def function(steps: int, state: list[Tensor], inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs, *state = func(inputs, state if is_lstm else state[0], *options)
        return outputs, state

    reads = (Read(args["input"]), *map(Read, initial))
    return Recurrence(operation.type, operation.origin, reads, function=function, states=len(initial))


@rule(*_RUNNING)
def running(operation: Operation) -> Node | None:
    source = operation.args["self"]
    if not operation.runs_along("self", operation.args["dim"]) or operation.results[0].index:
        return None
    if not source.is_variable and (counts := from_values(operation.results, operation.periods, operation.origin)):
        return counts
    plain_time(operation, source)
    (join, neutral), type, within = _RUNNING[operation.name], operation.type, operation.function(dtype=None)
    if abs(neutral) == inf and not type.dtype.is_floating_point:
        neutral = torch.iinfo(type.dtype).max if neutral > 0 else torch.iinfo(type.dtype).min

    # PyTorch adds up in a wider type. A total in the narrow one would soon stop taking small steps in.
    is_widened = operation.name in ("cumsum", "cumprod") and type.device.type != "mps"
    carried = _WIDER.get(type.dtype, type.dtype) if is_widened else type.dtype

    def function(steps: int, state: list[Tensor], inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        inputs = inputs.to(type.dtype).to(carried)
        results = join(state[0], within([steps], inputs) if steps > 1 else inputs)
        return results.to(type.dtype), [type.cut(results, steps - 1, steps)]

    reads = Read(source), Read(operation.node(type.full(1, neutral).to(carried)))
    return Recurrence(type, operation.origin, reads, function=function, states=1)


@rule("loop")
def loop(operation: Operation) -> Node:
    call, args = operation.calls[0], operation.args
    assert isinstance(call, Loop)
    body, items, dim, width = call.body, call.items, call.dim, call.width
    invariants = list(map(operation.node, args["invariants"]))
    initial = [_initial(operation, given, example.tensor) for given, example in zip(args["initial"], call.state)]
    if len(operation.type.times) > 1 or any(node.type.times for node in (*invariants, *initial)):
        raise operation.refusal("collects a loop in which each turn reads all the steps")
    per_turn = max(width, 1)
    type = operation.type.with_time(offset=operation.type.time.offset - per_turn * len(args["opening"]))

    def function(steps: int, state: list[Tensor], *operands: Tensor) -> tuple[Tensor, list[Tensor]]:
        results = []
        for turn in range(steps // per_turn):
            taken = [_taken(sequence, item, turn) for sequence, item in zip(operands, items)]
            result, *state = body(*taken, *operands[len(items) :], *state)
            results.append(result if width else result.unsqueeze(dim))
        return torch.cat(results, dim) if results[1:] else results[0], state

    reads = []
    for sequence, item in zip(map(operation.node, args["sequences"]), items):
        if not sequence.type.times or plain_time(operation, sequence).dim != item.dim:
            raise operation.refusal("collects a loop that walks along a tensor of a fixed length")
        reads.append(window_of(sequence, type.time, Blocks(per_turn, item.stride, max(item.width, 1), -item.start)))
    reads += map(Read, [*invariants, *initial])
    node: Node = Recurrence(
        type, operation.origin, tuple(reads), function=function, states=len(initial), counts_turns=call.counts_turns
    )
    for result in reversed(args["opening"]):
        node = padded(node, per_turn, node.type.time.offset + per_turn, (fill_of(operation, node, result), 0))
    return node


def _taken(sequence: Tensor, item: Item, turn: int) -> Tensor:
    start = turn * item.stride
    return sequence.narrow(item.dim, start, item.width) if item.width else sequence.select(item.dim, start)


def _initial(operation: Operation, given: Any, example: Tensor) -> Node:
    """Returns the start of a loop's state, in the shape that it has later. The model may give a plain number."""
    shape, dtype = tuple(example.shape), example.dtype
    if isinstance(given, int | float):
        return operation.node(torch.full_like(example, given))
    source = operation.node(operation.fixed(given))
    type = TensorType(shape, dtype, example.device, source.type.times)
    return mapped(type, lambda state: state.to(dtype).expand(shape), source)
