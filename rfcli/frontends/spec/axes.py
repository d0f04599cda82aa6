"""Determines a spec's axes, and expands its values to one per axis."""

from dataclasses import dataclass
from typing import Any

from rfcli.errors import RfcliError, listing
from rfcli.frontends.spec.items import Item, Spec
from rfcli.network import TIME

DEFAULT_AXES = {1: (TIME,), 2: ("height", "width"), 3: ("depth", "height", "width")}
_PER_AXIS_KEYS = ("kernel", "stride", "dilation", "scale", "output_padding")

Side = str | tuple[int, int]


@dataclass(frozen=True)
class Axes:
    names: tuple[str, ...]

    def each(self, item: Item, key: str, default: Any = None) -> list[Any]:
        """Returns the value of an entry's key for each axis. A single value applies to all axes."""
        value = getattr(item.keys, key)
        value = default if value is None else value
        if not isinstance(value, list):
            return [value] * len(self.names)
        if len(value) != len(self.names):
            raise item.error(f"`{key}` has {len(value)} values, but {self}", key)
        return value

    def sides(self, item: Item, key: str) -> list[Side]:
        """Returns the padding for each axis: a (before, after) pair, "same" or "causal"."""
        value = getattr(item.keys, key)
        per_axis: list[Any]
        if value == "causal":
            per_axis = ["causal" if name == TIME else 0 for name in self.names]
        elif len(self.names) == 1 and isinstance(value, list) and [type(v) for v in value] == [int, int]:
            per_axis = [value]
        else:
            per_axis = self.each(item, key)
        if value == "causal" and TIME not in self.names:
            hint = "name one in `axes`, such as [sensor, time]"
            raise item.error(f"causal padding needs a time axis, but {self}; {hint}", key)
        for name, side in zip(self.names, per_axis):
            if side == "causal" and name != TIME:
                raise item.error(f"causal padding is for the time axis, not {name}", key)
        return [_side(side) for side in per_axis]

    def __str__(self) -> str:
        return f"the {'axis is' if len(self.names) == 1 else 'axes are'} {listing(self.names)}"


def _side(value: Any) -> Side:
    if isinstance(value, list):
        return value[0], value[1]
    if isinstance(value, int):
        return value, value
    return (0, 0) if value == "valid" else str(value)


def axes_of(spec: Spec) -> Axes:
    """Returns the axes that the header names, or else those that the entries or the input's size imply."""
    size = spec.header.input.size
    if spec.header.axes:
        axes = Axes(tuple(TIME if name.lower() == TIME else name for name in spec.header.axes))
        if len(set(axes.names)) < len(axes.names):
            raise RfcliError("`axes` names an axis twice", spec.places["axes"])
    else:
        axes = Axes(DEFAULT_AXES[_count_in_entries(spec) or (len(size) if isinstance(size, list) else 1)])
    if isinstance(size, list) and len(size) != len(axes.names):
        raise RfcliError(f"the input's `size` has {len(size)} values, but {axes}", spec.places["input"])
    if spec.header.rate and TIME not in axes.names:
        raise RfcliError(f"`rate` needs a time axis, but {axes}; name one in `axes`", spec.places["rate"])
    return axes


def stated_axis_count(spec: Spec) -> int | None:
    """Returns the number of axes, if anything but the input tells it. Without `axes`, only a single axis is time."""
    if spec.header.axes:
        return len(spec.header.axes)
    is_timed = spec.header.rate or spec.expected.causal or any(map(_is_causal, spec.distinct_items()))
    return _count_in_entries(spec) or (1 if is_timed else None)


def _is_causal(item: Item) -> bool:
    return getattr(item.keys, "padding", None) == "causal" or getattr(item.keys, "causal", False)


def _count_in_entries(spec: Spec) -> int | None:
    return next(filter(None, map(_axes_implied, spec.distinct_items())), None)


def _axes_implied(item: Item) -> int | None:
    values = (getattr(item.keys, key, None) for key in _PER_AXIS_KEYS)
    return item.axes_implied or next((len(value) for value in values if isinstance(value, list)), None)
