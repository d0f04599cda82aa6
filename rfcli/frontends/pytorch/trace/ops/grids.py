"""Sampling at a grid of coordinates."""

from itertools import product
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.movement import regridded

_TAPS_BY_MODE = {0: 2, 1: 1, 2: 4}
"""The taps on each axis, for bilinear, nearest and bicubic sampling."""
_MOST_ROUNDING = 1e-4
"""A tap with more weight always counts, however coarse the grid's type is."""


@rule("grid_sampler_2d grid_sampler_3d", type="grid_sample")
def sample(call: OperatorCall) -> DependencyMap:
    if not call.constants.is_constant(call["grid"]):
        raise Unmodelled("its grid of coordinates depends on the input, on weights or on chance")
    signal = call.dep_map(call.first)
    swapped = (1, 0, *range(2, signal.rank))
    rows, channels, *size = signal.shape
    by_channel = signal.permuted(swapped).reshaped((channels, rows * prod(size)))
    sampled = by_channel.gathered(1, _taps(call, size)).reshaped((channels, rows, *call.shape[2:]))
    return regridded(call, sampled.permuted(swapped))


def _taps(call: OperatorCall, size: list[int]) -> NDArray[np.int64]:
    """Lists, for each point of the grid, the pixels of the flattened batch that get a weight; -1 for none.

    The operator itself is asked. No point reads two pixels of a lattice as wide as the kernel. So a map that is 1 on
    the lattice gives that pixel's weight, and a map of the pixels' numbers gives its number times that weight.
    """
    grid, width = call["grid"].cpu(), _TAPS_BY_MODE[call["interpolation_mode"]]
    modes = call["interpolation_mode"], call["padding_mode"], call["align_corners"]
    numbers = torch.arange(len(grid) * prod(size), dtype=torch.float64, device="cpu").reshape(-1, 1, *size)
    # A coordinate that is meant to hit a pixel misses it by the rounding of the grid's type.
    rounding = min(torch.finfo(grid.dtype).eps * max(size), _MOST_ROUNDING)
    is_nearest = width == 1
    dtype = grid.dtype if is_nearest and numbers.numel() * torch.finfo(grid.dtype).eps < 1 else torch.float64
    columns = []
    for offsets in product(range(width), repeat=len(size)):
        lattice = torch.zeros_like(numbers)
        lattice[(slice(None), slice(None), *(slice(offset, None, width) for offset in offsets))] = 1
        maps = torch.cat([lattice, lattice * numbers], 1).to(dtype)
        weight, weighted_number = call.func(maps, grid.to(dtype), *modes).unbind(1)
        columns.append(torch.where(weight.abs() > rounding, (weighted_number / weight).round(), -1).flatten())
    return torch.stack(columns, 1).long().numpy()
