"""The rules for tensors that grow with the input and hold none of it: fills, positions, masks and noise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.stream.live.evaluation import Evaluation
from rfcli.stream.live.model_record import DRAWS, FILLS
from rfcli.stream.live.nodes import Blockwise, Constant, Node, Positions, Read
from rfcli.stream.live.operation import Operation, type_of
from rfcli.stream.live.record import Origin, Value
from rfcli.stream.live.rules.stepwise import with_own_caches
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Span, TensorType


def of_positions(type: TensorType, origin: Origin, function: Callable[..., Tensor], *others: Read) -> Node:
    """Returns a node that applies a function to the positions along each of its times, and then to other sources."""
    positions = (Read(Positions.of(time, type.device, origin), along=(n,)) for n, time in enumerate(type.times))
    return Blockwise(type, origin, (*positions, *others), function=lambda steps, *tensors: function(*tensors))


@rule(*FILLS)
def filled(operation: Operation) -> Node:
    values = {result.tensor.flatten()[0].item() for result in operation.results if result.tensor.numel()}
    if len(values) != 1:
        raise operation.refusal("depends on the length of the input, which a stream cannot know")
    type = operation.type
    return Constant(type, operation.origin, value=torch.full((), values.pop(), dtype=type.dtype, device=type.device))


@rule(*DRAWS)
def drawn(operation: Operation) -> Node:
    raise operation.refusal("draws random numbers, so no stream could equal the offline result")


@rule("arange")
def counted(operation: Operation) -> Node:
    start, step = operation.fixed([operation.args.get("start", 0), operation.args.get("step", 1)])
    dtype = operation.type.dtype

    def function(positions: Tensor) -> Tensor:
        positions = positions.double() if isinstance(start * step, float) else positions
        return (positions if (start, step) == (0, 1) else positions * step + start).to(dtype)

    return of_positions(operation.type, operation.origin, function)


@rule("tril", "triu")
def triangle(operation: Operation) -> Node | None:
    if not (operation.runs_along("self", -1) and operation.runs_along("self", -2)):
        return None
    diagonal, compare = operation.fixed(operation.args["diagonal"]), torch.le if operation.name == "tril" else torch.ge

    def function(rows: Tensor, columns: Tensor, matrix: Tensor) -> Tensor:
        is_kept = compare(columns - diagonal, rows[:, None])
        return is_kept & matrix if matrix.dtype == torch.bool else torch.where(is_kept, matrix, matrix.new_zeros(()))

    return with_own_caches(of_positions(operation.type, operation.origin, function, Read(operation.args["self"])))


def from_values(values: Sequence[Value], periods: Sequence[int], origin: Origin) -> Node | None:
    """Continues a tensor from the values that it has in the records; None if they show no pattern.

    This serves what NumPy or a loop has made. Along one time, each period must add the same. Along two, each row must
    be that of a period earlier, moved on, and far from the diagonal it must stay level, or fall evenly as ALiBi does.
    """
    try:
        type = type_of(values, periods, origin)
    except CannotStream:
        return None
    longest = values[-1].tensor
    is_long_enough = all(longest.shape[time.dim] >= 4 * time.rate for time in type.times)
    if len(type.times) not in (1, 2) or not is_long_enough:
        return None
    node = (_rising if len(type.times) == 1 else _sliding)(type, origin, longest)
    for value in values:
        spans = tuple(Span(0, value.shape[time.dim]) for time in type.times)
        if not Evaluation().read(node, spans).equal(value.tensor):
            return None
    return node


def _rising(type: TensorType, origin: Origin, recorded: Tensor) -> Node:
    dim, rate = type.time.dim, type.time.rate
    first = recorded.narrow(dim, 0, rate).clone()
    rise = None if type.dtype == torch.bool else recorded.narrow(dim, rate, 1) - recorded.narrow(dim, 0, 1)

    def function(positions: Tensor) -> Tensor:
        in_period = first.index_select(dim, positions % rate)
        return in_period if rise is None else in_period + rise * type.along_time(positions // rate).to(type.dtype)

    return of_positions(type, origin, function)


def _sliding(type: TensorType, origin: Origin, recorded: Tensor) -> Node:
    rows, columns = type.times
    matrix = recorded.movedim((rows.dim, columns.dim), (0, 1))
    last = min(len(matrix) // rows.rate, matrix.shape[1] // columns.rate) - 1
    past = last * columns.rate
    # The last period's rows show the past, and those of the first one the future.
    table = torch.cat([matrix[last * rows.rate : (last + 1) * rows.rate, :past], matrix[: rows.rate]], 1)

    slope = (table[0, 1] - table[0, 0]).nan_to_num(0, 0, 0) if type.dtype.is_floating_point else None

    def function(row: Tensor, column: Tensor) -> Tensor:
        lag = column - (row // rows.rate * columns.rate)[:, None] + past
        entries = table.flatten(0, 1)[(row % rows.rate * table.shape[1])[:, None] + lag.clamp(0, table.shape[1] - 1)]
        if slope is not None and slope.any():
            entries = entries + lag.clamp(max=0)[(..., *[None] * slope.dim())] * slope
        return entries.movedim((0, 1), (rows.dim, columns.dim))

    return of_positions(type, origin, function)
