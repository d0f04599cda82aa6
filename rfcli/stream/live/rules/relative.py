"""Recognises the relative positions of Transformer-XL and the Conformer.

They multiply the queries by a table with one column for each lag, and then shift each row by reshapes, so that its
columns become keys. Neither the table nor the reshapes can be cut into steps, but the result can.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.network import ceil_div
from rfcli.stream.live.evaluation import Evaluation
from rfcli.stream.live.extrapolation import Unknown, extrapolated
from rfcli.stream.live.nodes import Node, Positions, Read
from rfcli.stream.live.operation import type_of
from rfcli.stream.live.program import Program
from rfcli.stream.live.record import Value, instances
from rfcli.stream.live.rules.stepwise import with_own_caches
from rfcli.stream.live.spans import Spans

_SHIFTS = ("reshape", "slice", "cat", "pad", "constant_pad_nd", "transpose", "permute")
_MOST_LAGS = 2048
"""Or three times the record's length. Further keys get the last column. The comparison shows if any is read."""
_MOST_ELEMENTS = 1 << 25


@dataclass(eq=False, repr=False, kw_only=True)
class RelativeScores(Node):
    """Reads the queries, their positions, and those of the keys."""

    table: Tensor
    own_column: int
    """The table's column for a key at the query's own position."""

    def compute(self, evaluation: Evaluation, spans: Spans) -> Tensor:
        (queries, rows, columns), (at, keys) = self._operands(evaluation, spans), spans
        last = self.table.shape[-1] - 1
        first = 0 if keys.grows_with else min(max(0, self.own_column + keys.start - at.stop + 1), last)
        count = min(max(first, self.own_column + keys.stop - 1 - at.start), last) - first + 1
        scores = (queries @ self.table.narrow(-1, first, count)).reshape(*self.type.shape[:-2], at.size, count)
        index = (columns - rows[:, None] + self.own_column - first).clamp(0, count - 1)
        return scores.gather(-1, index.expand(*scores.shape[:-1], -1))


def relative_scores(values: Sequence[Value], periods: Sequence[int], nodes: Mapping[Value, Node]) -> Node | None:
    """Returns a node for a tensor that is such a product after its shift; None for any other."""
    products = list(map(_before_the_shift, values))
    calls = [product.call for product in products if product.call and product.call.name in ("matmul", "bmm")]
    if len(calls) < len(values) or values[0].call is None or values[0] is products[0]:
        return None
    (queries, table), (_, longer_table) = (instances(call.args, Value) for call in calls[:2])
    try:
        type = type_of(values, periods, values[0].call.origin)
    except CannotStream:
        return None
    last_two = [len(type.shape) - 2, len(type.shape) - 1]
    if table.is_variable or queries not in nodes or [time.dim for time in type.times] != last_two:
        return None
    if not all(map(_is_shifted, products, values)):
        return None
    growth = values[1].shape[-1] - values[0].shape[-1]
    times = max(0, ceil_div(_MOST_LAGS - values[0].shape[-1], growth), (2 * values[0].shape[-1]) // growth)
    while (lags := _table_for(table, longer_table, times)) is None:
        if not (times := times // 2):
            return None
    origin = values[0].call.origin
    positions = (Read(Positions.of(time, type.device, origin), along=(n,)) for n, time in enumerate(type.times))
    own_column = values[0].shape[-1] + times * growth - 1
    return with_own_caches(
        RelativeScores(type, origin, (Read(nodes[queries]), *positions), table=lags, own_column=own_column)
    )


def _before_the_shift(value: Value) -> Value:
    while value.call and value.call.name in _SHIFTS:
        variable = [operand for operand in instances(value.call.args, Value) if operand.is_variable]
        if len(variable) != 1:
            break
        (value,) = variable
    return value


def _is_shifted(product: Value, shifted: Value) -> bool:
    """Whether query i and key j get the product's column `j - i + length - 1`, wherever it has that column."""
    length, columns = shifted.shape[-1], product.shape[-1]
    if not shifted.shape[-2] == product.shape[-2] == length:
        return False
    numbered = torch.arange(1, product.tensor.numel() + 1, dtype=torch.float64, device=product.tensor.device)
    (moved,) = Program.between([product], [shifted])(numbered.reshape(product.shape))
    rows, steps = numbered.reshape(-1, length, columns), torch.arange(length, device=numbered.device)
    wanted = steps - steps[:, None] + length - 1
    expected = rows.gather(-1, wanted.clamp(max=columns - 1).expand(len(rows), -1, -1))
    if moved.numel() != expected.numel():
        return False
    return bool(((moved.reshape(expected.shape) == expected) | (wanted >= columns)).all())


def _table_for(table: Value, longer: Value, times: int) -> Tensor | None:
    """Returns the table as it would be on a longer input; None if the model's own ends before that."""
    try:
        result = extrapolated(table, longer, times, _MOST_ELEMENTS)
    except (Unknown, RuntimeError, IndexError):
        return None
    return result if result.shape[-1] == table.shape[-1] + times * (longer.shape[-1] - table.shape[-1]) else None
