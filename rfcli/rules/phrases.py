"""Formats numbers and lengths, in the same way for findings and for reports."""

from collections.abc import Sequence
from fractions import Fraction
from math import prod

from rfcli.analysis import Latency
from rfcli.errors import listing
from rfcli.network import Network
from rfcli.units import counted, decimal, millimetres, milliseconds, step_name

_MOST_SHARES = 10
_SPACE = {"depth", "height", "width"}

Line = tuple[str, str]
"""A label and its text."""


def time_unit(network: Network) -> str:
    return "frame" if network.start else step_name(network.rate)


def is_image_axis(network: Network, axis: int) -> bool:
    """Whether the axis is one in space, and the input is no volume."""
    return network.axes[axis] in _SPACE and not _SPACE.issubset(network.axes)


def unit_of(network: Network, axis: int) -> str:
    if axis == network.time_axis:
        return time_unit(network)
    if network.axes[axis] not in _SPACE or network.start:
        return "position"
    return "pixel" if is_image_axis(network, axis) else "voxel"


def length_on(network: Network, axis: int, length: int | Fraction, *, exact: bool = True) -> str:
    """Formats a length, such as "379 samples (379 ms)" or "5 voxels (4 mm)". With `exact`, a fraction stays one."""
    words = counted(length, unit_of(network, axis))
    if not exact and length.denominator > 1:
        words = f"{decimal(float(length))} {unit_of(network, axis)}s"
    if axis == network.time_axis and network.rate:
        return f"{words} ({decimal(milliseconds(length, network.rate))} ms)"
    if spacing := network.spacing_on(axis):
        return f"{words} ({decimal(millimetres(length, spacing))} mm)"
    return words


def position_text(position: int, grid: Sequence[int]) -> str:
    """Names a step, or a place in a grid that is counted row by row.

    >>> position_text(26, (12, 12)), position_text(26, (64,))
    ('(2, 2)', 'step 26')
    """
    places = [position // prod(grid[axis + 1 :]) % size for axis, size in enumerate(grid)]
    return f"({', '.join(map(str, places))})" if len(grid) > 1 else f"step {position}"


def each_axis(network: Network, texts: Sequence[str]) -> str:
    """Returns the text that all axes share, or else each axis's name with its text."""
    return texts[0] if len(set(texts)) == 1 else "; ".join(map("{}: {}".format, network.axes, texts))


def lengths(network: Network, values: Sequence[int | Fraction | None]) -> str:
    """Formats one length per axis."""
    return each_axis(network, ["none" if n is None else length_on(network, axis, n) for axis, n in enumerate(values)])


def abbreviated(count: int) -> str:
    """Formats a large count with the prefix M, G or T."""
    for size, prefix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if size <= count < 10**18:
            return f"{count / size:.{max(0, 4 - len(str(count // size)))}f} {prefix}"
    return f"{count:,}"


def on_axes(network: Network, axes: Sequence[int]) -> str:
    """Returns a phrase such as " on height", or an empty string if `axes` are all the axes."""
    return "" if len(axes) == len(network.axes) else f" on {listing(network.axes[axis] for axis in axes)}"


def per_axis(values: Sequence[object], separator: str = "×") -> str:
    """Formats one value per axis. If all are equal, the value is shown once."""
    words = ["-" if value is None else str(value) for value in values]
    return words[0] if len(set(words)) == 1 else separator.join(words)


def latency_shares(latency: Latency) -> str:
    """Lists the shares of a latency so that they add up. If there are many, the small ones are summed."""
    _, *shares = latency.shares
    ranked = sorted(range(len(shares)), key=lambda index: -shares[index].samples)
    named = sorted(ranked if len(ranked) <= _MOST_SHARES else ranked[: _MOST_SHARES - 2])
    parts = [f"{shares[index].samples} in {shares[index].layer.known_as}" for index in named]
    if rest := [shares[index].samples for index in ranked[len(named) :]]:
        parts.append(f"{sum(rest)} in {len(rest)} other layers")
    return listing([*parts, "1 for the newest step itself"])
