"""Numbers and lengths in words, the same in findings and in reports."""

from collections.abc import Sequence
from fractions import Fraction

from rfcli.network import Network
from rfcli.units import decimal, milliseconds


def counted(count: int | Fraction, noun: str) -> str:
    return f"{count} {noun}{'' if 0 < count <= 1 else 's'}"


def unit_of(network: Network, axis: int) -> str:
    if axis == network.time_axis:
        return "sample"
    return "pixel" if network.axes[axis] in ("height", "width", "depth") else "position"


def length_on(network: Network, axis: int, length: int | Fraction) -> str:
    """Such as "379 samples (379 ms)"."""
    words = counted(length, unit_of(network, axis))
    if axis == network.time_axis and network.rate:
        return f"{words} ({decimal(milliseconds(length, network.rate))} ms)"
    return words


def per_axis(values: Sequence[object], separator: str = "×") -> str:
    """Equal axes print as one value."""
    words = ["-" if value is None else str(value) for value in values]
    return words[0] if len(set(words)) == 1 else separator.join(words)
