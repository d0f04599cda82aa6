"""Converts the lengths that users give to positions of a network's input."""

from collections.abc import Callable
from fractions import Fraction
from math import ceil

from rfcli.errors import RfcliError, listing
from rfcli.expectations import require_possible_chunk
from rfcli.network import TIME, Network
from rfcli.units import AxisLengths, Extent, FrameRate, Length, Spacing, counted


def at_least(network: Network, length: Extent | None, option: str) -> int | None:
    """Converts a length to input positions, rounding up. It must come to the same on each axis that it applies to."""
    converted = on_each_axis(network, length, option, ceil)
    if not isinstance(converted, AxisLengths):
        return converted
    if network.time_axis is not None:
        raise RfcliError(f"{network.name}: {option} takes one length here, along time")
    if len(set(converted.by_axis)) > 1:
        problem = f"{option} takes the same number of positions on each axis here, and this comes to"
        sizes = "×".join(map(str, converted.by_axis))
        raise RfcliError(f"{network.name}: {problem} {sizes}. `rfcli check --target` judges each axis on its own")
    return int(converted)


def on_each_axis(
    network: Network, length: Extent | None, option: str, rounded: Callable[[Fraction], int]
) -> int | None:
    """Converts a length to input positions. Millimetres, or a value for each axis, give `AxisLengths`."""
    if length is None:
        return None
    if isinstance(length, Length) and not length.in_millimetres:
        return max(1, rounded(positions(network, length, option) or Fraction()))
    by_axis: dict[int, Length]
    if isinstance(length, Length):
        by_axis = dict.fromkeys(_axes_in_space(network, f"a length in mm for {option}"), length)
    elif len(length) == len(network.axes):
        by_axis = dict(enumerate(length))
    else:
        raise RfcliError(f"{option} has {len(length)} values, but {network.name} has {_the_axes(network)}")
    exact = {axis: _positions_on(network, axis, each, option) for axis, each in by_axis.items()}
    return AxisLengths.of(
        [max(1, rounded(exact[axis])) if axis in exact else None for axis in range(len(network.axes))]
    )


def _positions_on(network: Network, axis: int, length: Length, option: str) -> Fraction:
    is_time = axis == network.time_axis
    if length.in_millimetres if is_time else length.in_seconds:
        unit = "length in mm" if is_time else "duration"
        raise RfcliError(f"{network.name}: {option} takes no {unit} for the {network.axes[axis]} axis")
    if not length.in_millimetres:
        return (positions(network, length, option) if is_time else None) or length.amount
    if spacing := network.spacing_on(axis):
        return length.amount / spacing
    raise RfcliError(f"{network.name}: a length in mm for {option} needs a spacing; give --spacing, such as 0.8")


def spacing_by_axis(network: Network, spacing: Spacing) -> tuple[Fraction | None, ...]:
    """Gives each axis other than time its spacing."""
    axes = _axes_in_space(network, "--spacing")
    if len(spacing) not in (1, len(axes)):
        wanted = f"one value, or one for each of {listing(network.axes[axis] for axis in axes)}"
        wanted = wanted if axes[1:] else f"one value, for {network.axes[axes[0]]}"
        raise RfcliError(f"--spacing has {counted(len(spacing), 'value')}, but {network.name} takes {wanted}")
    by_axis = dict(zip(axes, spacing * len(axes)))
    return tuple(map(by_axis.get, range(len(network.axes))))


def _axes_in_space(network: Network, what: str) -> list[int]:
    if axes := [axis for axis in range(len(network.axes)) if axis != network.time_axis]:
        return axes
    raise RfcliError(f"{what} needs an axis in space, but {network.name} has only time")


def _the_axes(network: Network) -> str:
    return f"the {'axes' if network.axes[1:] else 'axis'} {listing(network.axes)}"


def positions(network: Network, length: Length | None, option: str) -> Fraction | None:
    """Converts a length or a duration to input positions. `option` is named in the error message."""
    if length and length.in_seconds:
        require_time_axis(network, f"a duration for {option}")
        if network.rate is None:
            where = "--rate, or `rate:` in the spec" if network.syntax == "yaml" else "--rate"
            raise RfcliError(f"{network.name}: a duration for {option} needs a sample rate; give {where}")
        if option == "--chunk":
            require_possible_chunk(length.positions(network.rate))
    start = network.start if network.time_axis is not None and not isinstance(network.rate, FrameRate) else None
    if length and length.in_samples and start and start.jump_on(TIME) != 1:
        problem = f"{option} is in samples, but lengths count the positions of {start.name}"
        raise RfcliError(f"{network.name}: {problem}. Give a plain number of those, or a duration and --rate")
    return length.positions(network.rate) if length else None


def require_time_axis(network: Network, what: str) -> None:
    if network.time_axis is None:
        has = f"{network.name} has only {listing(network.axes)}"
        raise RfcliError(f"{what} needs a time axis, but {has}; name one {how_to_name_time(network)}")


def how_to_name_time(network: Network) -> str:
    if network.syntax == "yaml":
        return f"in the spec, such as `axes: [{', '.join([*network.axes[:-1], 'time'])}]`"
    return "with a T in --layout, such as --layout NCHT"
