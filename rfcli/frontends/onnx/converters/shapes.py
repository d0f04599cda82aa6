"""Operators that make tensors, or rearrange them."""

from collections.abc import Sequence
from functools import reduce
from math import ceil, prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import Ints, converter, dtype_of, ints, require

_PADDING_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}

converter("Shape")(lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64))
converter("Size")(lambda x: torch.tensor(x.numel()))
converter("Concat")(lambda *parts, axis: torch.cat(parts, axis))
converter("Transpose")(lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]))
converter("Expand")(lambda x, shape: x.expand(np.broadcast_shapes(x.shape, ints(shape))))
converter("Tile")(lambda x, repeats: x.repeat(ints(repeats)))
converter("Range")(
    lambda start, limit, delta, stash_type=1: torch.arange(
        *(number.item() for number in (start, limit, delta)), dtype=start.dtype
    )
)
converter("SequenceEmpty")(lambda dtype=1: [[]])
converter("SequenceConstruct")(lambda *parts: [list(parts)])
converter("SequenceAt")(lambda parts, position: parts[int(position)])
converter("SequenceLength")(lambda parts: torch.tensor(len(parts)))
converter("ConcatFromSequence")(lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis))


@converter("SequenceInsert")
def inserted(parts: list[Tensor], part: Tensor, position: Tensor | None = None) -> list[list[Tensor]]:
    place = len(parts) if position is None else int(position)
    return [[*parts[:place], part, *parts[place:]]]


@converter("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> list[list[Tensor]]:
    if split is None:
        return [list(x.split(1, axis) if keepdims else x.unbind(axis))]
    return [list(torch.split(x, split.tolist(), axis))]


@converter("ConstantOfShape")
def filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (
        torch.zeros(ints(shape), dtype=torch.float32)
        if value is None
        else value.reshape(()).expand(ints(shape)).clone()
    )


@converter("EyeLike")
def eye(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    return torch.ones(x.shape, dtype=x.dtype if dtype is None else dtype_of(dtype)).triu(k).tril(k)


@converter("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return (x.triu if upper else x.tril)(0 if k is None else int(k))


@converter("Reshape")
def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[dim] for dim, size in enumerate(ints(shape))])


@converter("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@converter("Squeeze")
def squeeze(x: Tensor, axes: Ints = None) -> Tensor:
    dims = [dim % x.dim() for dim in ints(axes)] or [dim for dim, size in enumerate(x.shape) if size == 1]
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in dims])


@converter("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added = ints(axes)
    return reduce(torch.unsqueeze, sorted(dim % (x.dim() + len(added)) for dim in added), x)


@converter("Split")
def split(x: Tensor, split: Ints = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> Sequence[Tensor]:
    return torch.split(x, ints(split) or ceil(x.shape[axis] / outputs), axis)


@converter("Slice")
def sliced(x: Tensor, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Tensor:
    count = len(ints(starts))
    for start, end, dim, step in zip(ints(starts), ints(ends), ints(axes) or range(count), ints(steps) or [1] * count):
        taken = range(x.shape[dim])[max(start, -x.shape[dim]) : end : step]
        if step < 0:
            x = x.index_select(dim, torch.tensor(taken, dtype=torch.int64))
        elif len(taken) < x.shape[dim]:
            x = x[(*(slice(None),) * (dim % x.dim()), slice(taken.start, taken.stop, step))]
    return x


@converter("Pad")
def pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints = None, mode: str = "constant") -> Tensor:
    amounts, dims = ints(pads), [dim % x.dim() for dim in ints(axes)] or range(x.dim())
    sides = {dim: pair for dim, pair in zip(dims, zip(amounts, amounts[len(dims) :])) if any(pair)}
    require(all(x.shape[dim] + min(pair) >= 0 for dim, pair in sides.items()), "a crop past the other end")
    if mode == "constant":
        torch_pads = [
            side for dim in range(min(sides, default=x.dim()), x.dim())[::-1] for side in sides.get(dim, (0, 0))
        ]
        fill = value.item() if isinstance(value, Tensor) and value.numel() else value if isinstance(value, float) else 0
        return F.pad(x, torch_pads, value=fill) if torch_pads else x
    for dim, pair in sides.items():  # In these modes, PyTorch pads one axis only as the last of three.
        moved = x.movedim(dim, -1)
        rows = moved if moved.dim() == 3 else moved.reshape(1, -1, moved.shape[-1])
        x = F.pad(rows, pair, _PADDING_MODES[mode]).reshape(*moved.shape[:-1], -1).movedim(-1, dim)
    return x


@converter("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@converter("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
