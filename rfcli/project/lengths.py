"""Converts the lengths that users give to positions of a network's input."""

from fractions import Fraction
from math import ceil

from rfcli.errors import RfcliError, listing
from rfcli.expectations import require_possible_chunk
from rfcli.network import Network
from rfcli.units import Length


def at_least(network: Network, length: Length | None, option: str) -> int | None:
    """Converts a length to input positions, rounding up."""
    exact = positions(network, length, option)
    return None if exact is None else ceil(exact)


def positions(network: Network, length: Length | None, option: str) -> Fraction | None:
    """Converts a length or a duration to input positions. `option` is named in the error message."""
    if length and length.in_seconds:
        require_time_axis(network, f"a duration for {option}")
        if network.rate is None:
            where = "--rate, or `rate:` in the spec" if network.syntax == "yaml" else "--rate"
            raise RfcliError(f"{network.name}: a duration for {option} needs a sample rate; give {where}")
        if option == "--chunk":
            require_possible_chunk(length.positions(network.rate))
    return length.positions(network.rate) if length else None


def require_time_axis(network: Network, what: str) -> None:
    if network.time_axis is None:
        has = f"{network.name} has only {listing(network.axes)}"
        raise RfcliError(f"{what} needs a time axis, but {has}; name one {how_to_name_time(network)}")


def how_to_name_time(network: Network) -> str:
    if network.syntax == "yaml":
        return f"in the spec, such as `axes: [{', '.join([*network.axes[:-1], 'time'])}]`"
    return "with a T in --layout, such as --layout NCHT"
