"""Operators that read or write at indices."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import along, converter, require

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _non_negative(indices: Tensor, size: int) -> Tensor:
    return indices.long() % size


@converter("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: Any = (*(slice(None),) * (axis % x.dim()), indices.long())
    return x[index] if indices.dim() else x.select(axis, int(indices))


def looked_up(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Converts a Gather from a constant table at indices that depend on the input, which is an embedding."""
    try:
        return F.embedding(indices, table) if table.dim() == 2 and not axis else gather(table, indices, axis)
    except IndexError:  # A negative index.
        return gather(table, indices, axis)


@converter("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _non_negative(indices, x.shape[axis]))


@converter("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    rows = (along(torch.arange(x.shape[dim]), dim, indices.dim() - 1) for dim in range(batch_dims))
    return x[(*rows, *indices.unbind(-1))]


@converter("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _non_negative(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    require(reduction in _REDUCTIONS, f"the reduction {reduction}")
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@converter("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"the reduction {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@converter("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    index, classes = indices.long().unsqueeze(-1), torch.arange(int(depth))
    return torch.where((index == classes) | (index == classes - len(classes)), values[1], values[0]).movedim(-1, axis)


@converter("TopK")
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Tensor]:
    # ONNX breaks ties by the lower index, which only a stable sort promises.
    return [result.narrow(axis, 0, int(k)) for result in x.sort(dim=axis, descending=bool(largest), stable=True)]


@converter("ReverseSequence")
def reversed_sequences(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps, ends = along(torch.arange(x.shape[time_axis]), time_axis, x.dim()), along(lengths, batch_axis, x.dim())
    return x.gather(time_axis, torch.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@converter("TensorScatter")
def written_into(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = along(torch.arange(update.shape[axis]), axis, cache.dim())
    places = places if starts is None else places + along(starts, 0, cache.dim())
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


converter("NonZero")(lambda x: x.nonzero().t())
