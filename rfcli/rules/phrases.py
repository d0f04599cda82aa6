"""Numbers and lengths in words, the same in findings and in reports."""

from collections.abc import Sequence
from fractions import Fraction

from rfcli.analysis import Latency
from rfcli.errors import listing
from rfcli.network import Network
from rfcli.units import counted, decimal, milliseconds, step_name

_MOST_SPENDERS = 10

Line = tuple[str, str]
"""A label, and what is said under it."""


def unit_of(network: Network, axis: int) -> str:
    if axis == network.time_axis:
        return step_name(network.rate)
    return "pixel" if network.axes[axis] in ("height", "width", "depth") else "position"


def length_on(network: Network, axis: int, length: int | Fraction, *, exact: bool = True) -> str:
    """Words a length, such as "379 samples (379 ms)". A fraction stays one if `exact`."""
    words = counted(length, unit_of(network, axis))
    if not exact and length.denominator > 1:
        words = f"{decimal(float(length))} {unit_of(network, axis)}s"
    if axis == network.time_axis and network.rate:
        return f"{words} ({decimal(milliseconds(length, network.rate))} ms)"
    return words


def each_axis(network: Network, texts: Sequence[str]) -> str:
    """Names the axes only where they differ."""
    return texts[0] if len(set(texts)) == 1 else "; ".join(map("{}: {}".format, network.axes, texts))


def lengths(network: Network, values: Sequence[int | Fraction | None]) -> str:
    return each_axis(network, ["none" if n is None else length_on(network, axis, n) for axis, n in enumerate(values)])


def abbreviated(count: int) -> str:
    for size, prefix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if size <= count < 10**18:
            return f"{count / size:.{max(0, 4 - len(str(count // size)))}f} {prefix}"
    return f"{count:,}"


def on_axes(network: Network, axes: Sequence[int]) -> str:
    """Names the axes, unless what is said holds for all of them."""
    return "" if len(axes) == len(network.axes) else f" on {listing(network.axes[axis] for axis in axes)}"


def per_axis(values: Sequence[object], separator: str = "×") -> str:
    """Words one value per axis. Equal axes print as one value."""
    words = ["-" if value is None else str(value) for value in values]
    return words[0] if len(set(words)) == 1 else separator.join(words)


def spenders(latency: Latency) -> str:
    """Words the shares of a latency so that they add up. Where there are many, the small ones stand together."""
    _, *shares = latency.shares
    ranked = sorted(range(len(shares)), key=lambda index: -shares[index].samples)
    named = sorted(ranked if len(ranked) <= _MOST_SPENDERS else ranked[: _MOST_SPENDERS - 2])
    parts = [f"{shares[index].samples} in {shares[index].layer.known_as}" for index in named]
    if rest := [shares[index].samples for index in ranked[len(named) :]]:
        parts.append(f"{sum(rest)} in {len(rest)} other layers")
    return listing([*parts, "1 for the newest step itself"])
