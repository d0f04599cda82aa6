"""Interpolation to another size."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import floor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import along, converter, ints, require

Array = np.typing.NDArray[Any]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converter("Upsample")
def upsample(x: Tensor, scales: Tensor, mode: str = "nearest") -> Tensor:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor", opset=11
    )


@converter("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11 and roi is not None:
        return upsample(x, roi, mode)
    require(keep_aspect_ratio_policy == "stretch", "a kept aspect ratio")
    dims, is_sized = [dim % x.dim() for dim in axes or range(x.dim())], bool(ints(sizes))
    factors = [size / x.shape[dim] for dim, size in zip(dims, ints(sizes))] or (
        scales.tolist() if scales is not None else []
    )
    lengths = ints(sizes) or [floor(np.float32(factor) * x.shape[dim]) for dim, factor in zip(dims, factors)]
    changed = {dim: (length, factor) for dim, length, factor in zip(dims, lengths, factors) if factor != 1}
    grid = coordinate_transformation_mode
    torch_mode = _pytorch_mode(x, changed, mode, grid, nearest_mode, cubic_coeff_a == (-0.5 if antialias else -0.75))
    if changed and torch_mode and antialias == exclude_outside:
        per_dim = [changed.get(dim, (x.shape[dim], 1.0)) for dim in range(2, x.dim())]
        size, factor = (
            ([length for length, _ in per_dim], None) if is_sized else (None, [scale for _, scale in per_dim])
        )
        corners = None if mode == "nearest" else grid == "align_corners"
        result: Tensor = F.interpolate(x, size, factor, torch_mode, corners, antialias=bool(antialias))
        return result
    require(not antialias, "antialiasing of this kind")
    for dim, (length, scale) in changed.items():
        coordinates = _source_coordinates(grid, x.shape[dim], length, scale)
        if mode == "nearest":
            x = x.index_select(
                dim, torch.tensor(_ROUNDINGS[nearest_mode](coordinates).clip(0, x.shape[dim] - 1).astype(int))
            )
        else:
            x = _interpolated(x, dim, coordinates, cubic_coeff_a if mode == "cubic" else None, bool(exclude_outside))
    return x


def _pytorch_mode(
    x: Tensor, changed: dict[int, tuple[int, float]], mode: str, grid: str, rounding: str, has_its_cubic: bool
) -> str | None:
    """Returns the equivalent mode of `F.interpolate`, or None. That call tells the tracer more than a table of taps."""
    if not (3 <= x.dim() <= 5 and min(changed, default=2) >= 2 and x.is_floating_point()):
        return None
    is_centred = grid in ("half_pixel", "pytorch_half_pixel") and all(length > 1 for length, _ in changed.values())
    if mode == "nearest":
        is_exact = is_centred and rounding == "round_prefer_ceil"
        return "nearest" if (grid, rounding) == ("asymmetric", "floor") else "nearest-exact" if is_exact else None
    is_whole = all(length == x.shape[dim] * scale for dim, (length, scale) in changed.items())
    if not (is_centred or (grid == "align_corners" and is_whole)):
        return None
    if mode == "cubic":
        return "bicubic" if x.dim() == 4 and has_its_cubic else None
    return ("linear", "bilinear", "trilinear")[x.dim() - 3]


def _source_coordinates(grid: str, size: int, length: int, scale: float) -> Array:
    """Returns the input coordinate of each output position."""
    steps = np.arange(length)
    centred = (steps + 0.5) / scale - 0.5
    known = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - length / (size * scale)),
        "pytorch_half_pixel": centred * (length > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": steps * (size - 1) / max(1, length - 1),
        "asymmetric": steps / scale,
    }
    require(grid in known, f"the mode {grid}")
    return np.asarray(known[grid])


def _interpolated(x: Tensor, dim: int, places: Array, cubic: float | None, excludes_outside: bool) -> Tensor:
    """Interpolates along one dimension: linearly, or cubically with the coefficient `cubic`."""
    taps = np.floor(places).astype(int) + np.array([0, 1] if cubic is None else [-1, 0, 1, 2])[:, None]
    distance, weights = abs(taps - places), 1 - abs(taps - places)
    if cubic is not None:
        weights = np.where(
            distance <= 1,
            ((cubic + 2) * distance - cubic - 3) * distance**2 + 1,
            cubic * (distance - 1) * (distance - 2) ** 2,
        )
    if excludes_outside:
        weights *= (taps >= 0) & (taps < x.shape[dim])
        weights /= weights.sum(0)
    taps = np.where(distance % 1 == 0, places.astype(int), taps).clip(0, x.shape[dim] - 1)  # No tap has a weight of 0.
    weighted_taps = zip(torch.tensor(taps), torch.tensor(weights, dtype=x.dtype))
    return reduce(
        torch.add, (x.index_select(dim, positions) * along(weight, dim, x.dim()) for positions, weight in weighted_taps)
    )
