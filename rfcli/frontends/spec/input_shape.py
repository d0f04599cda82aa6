"""Reads an `input` that is a tensor's shape, such as [3, 32, 32], and notes what was assumed about the input.

A shape has the channels first, as in PyTorch, perhaps behind a batch. One that may well mean something else is refused.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from rfcli.errors import RfcliError, listing
from rfcli.frontends.spec.axes import DEFAULT_AXES, stated_axis_count
from rfcli.frontends.spec.document import YamlNode
from rfcli.frontends.spec.items import Spec
from rfcli.frontends.spec.schema import InputKeys
from rfcli.frontends.spec.thousands import grouped_numbers, thousands_error, with_leading_zero, without_thousands
from rfcli.frontends.spec.values import Count, split_axes
from rfcli.units import counted

MOST_NUMBERS = 2 + max(DEFAULT_AXES)
ANY_BATCH = ("None", "N", "B", "batch", "-1")
_FEW_CHANNELS = 4
"""A number up to this is far more likely a count of channels than a size."""
_WIDEST_IMAGE = 8
"""An image is seldom this many times as wide as it is high."""
_LARGEST_IMAGE = 1024
_KINDS = {1: "a signal in time", 2: "an image", 3: "a volume"}


def with_input_shape(spec: Spec, node: YamlNode) -> Spec:
    """Returns the spec with the channels and the size that the shape in `node` gives."""
    stated = stated_axis_count(spec)
    parts = [part.value for part in node.value] if isinstance(node.value, list) else _split(str(node.value))
    shape, has_batch = _numbers(parts)
    keys = _likely_reading(shape, has_batch, stated)
    if number := _thousands_in_shape(node.as_typed(), keys, stated):
        raise thousands_error(number, spec.places["input"])
    if not shape:
        problem = (
            f"`input` must be a shape of up to {MOST_NUMBERS} whole numbers above 0, such as [3, 32, 32], "
            f"or a mapping such as {{channels: 3, size: [32, 32]}}; got {node.in_full()}"
        )
        raise RfcliError(problem, spec.places["input"])
    if keys is None:
        raise RfcliError(_ambiguity(shape, stated), spec.places["input"])
    notes = []
    if not (stated or has_batch) and len(shape) == 3 and len(_size(keys)) == 2 and keys.channels != 3:
        notes.append(
            f"`input` is taken for an image with {counted(shape[0], 'channel')}. If it is a batch of signals in time, "
            "add `axes: [time]`."
        )
    return replace(spec, header=spec.header.model_copy(update={"input": keys}), notes=tuple(notes))


def require_plain_size(spec: Spec, node: YamlNode) -> None:
    """Raises if `size` may have a comma for thousands, unless the number of axes shows that it has none."""
    size, typed = _size(spec.header.input), node.as_typed()
    number = with_leading_zero(typed)
    if not number and stated_axis_count(spec) != len(size):
        number = next(iter(grouped_numbers(typed)), None)
    if number:
        raise thousands_error(number, spec.places["input"]._replace(line=node.line))


def with_size_note(spec: Spec) -> Spec:
    """Adds a note where `size` may be meant for an image, though it gives another number of axes."""
    channels, size = spec.header.input.channels, spec.header.input.size
    if stated_axis_count(spec):
        return spec
    if isinstance(size, int) and size <= _LARGEST_IMAGE and (channels or 1) <= _FEW_CHANNELS:
        taken, image, axes = 1, f"size: [{size}, {size}]", "[time]"
    elif isinstance(size, list) and len(size) == 3 and size[0] <= _FEW_CHANNELS and not channels:
        taken, image, axes = 3, f"input: {size}", "[depth, height, width]"
    else:
        return spec
    note = f"The input is taken for {_KINDS[taken]}. For an image, write `{image}`; if not, add `axes: {axes}`."
    return replace(spec, notes=(note,))


def _numbers(parts: Sequence[object]) -> tuple[list[int], bool]:
    """Returns a shape's numbers, or none if it is no shape, and whether the first is a batch of no fixed size."""
    has_batch = len(parts) > 2 and (parts[0] is None or str(parts[0]).lower() in map(str.lower, ANY_BATCH))
    try:
        shape = TypeAdapter(list[Count]).validate_python(["1", *parts[1:]] if has_batch else parts)
    except ValidationError:
        shape = []
    return shape if len(parts) <= MOST_NUMBERS else [], has_batch


def _thousands_in_shape(typed: str, keys: InputKeys | None, stated: int | None) -> str | None:
    """Finds a number with a comma for thousands, if the shape makes sense with that. `keys` is the plain reading."""
    if number := with_leading_zero(typed):
        return number
    numbers = grouped_numbers(typed)
    if not numbers or (keys and _is_likely_an_image(keys, stated)):
        return None
    return numbers[0] if _likely_reading(*_numbers(_split(without_thousands(typed))), stated) else None


def _is_likely_an_image(keys: InputKeys, stated: int | None) -> bool:
    """Whether the sizes are likely ones for the several axes that the spec states, or for a colour image."""
    size = _size(keys)
    is_in_colour = keys.channels == 3 and len(size) == 2 and not _is_long(*size)
    return min(size) > _FEW_CHANNELS and ((stated or 1) > 1 or is_in_colour)


def _size(keys: InputKeys) -> list[int]:
    return keys.size if isinstance(keys.size, list) else [keys.size] if keys.size else []


def _likely_reading(shape: list[int], has_batch: bool, stated: int | None) -> InputKeys | None:
    if not shape:
        return None
    count = stated or (len(shape) - 2 if has_batch else _likely_axis_count(shape))
    return _reading(shape, count) if count in DEFAULT_AXES else None


def _split(text: str) -> list[str]:
    """Splits `3x32x32`, `(3, 32, 32)` and `3,32,32`. A `16,000` stays whole, to be refused as ambiguous."""
    is_thousands = re.fullmatch(r"\d{1,3}(,\d{3})+", text)
    parts = split_axes(text if is_thousands else text.replace(",", ", "))
    return parts if isinstance(parts, list) else [text]


def _likely_axis_count(shape: Sequence[int]) -> int | None:
    """Tells the number of axes from the numbers alone; None if they leave it open."""
    if len(shape) < 3:
        return 1 if _is_long(shape[0], shape[-1]) else None
    if len(shape) == 3 and shape[1] == shape[2]:
        return 2
    if shape[1] <= _FEW_CHANNELS or len(shape) == MOST_NUMBERS:
        return len(shape) - 2
    return 2 if len(shape) == 3 and shape[0] == 3 else None


def _reading(shape: list[int], count: int) -> InputKeys | None:
    """Reads a shape with this many axes; None if it does not fit, or may mean something else."""
    if len(shape) == count:
        return InputKeys(size=shape) if min(shape) > _FEW_CHANNELS else None
    if len(shape) - count not in (1, 2):
        return None
    channels, *size = shape[-count - 1 :]
    may_be_an_image = (len(shape), count) == (3, 1) and shape[0] > 1 and not _is_long(channels, size[0])
    return InputKeys(channels=channels, size=size) if _comes_first(channels, size) and not may_be_an_image else None


def _is_long(channels: int, length: int) -> bool:
    return _WIDEST_IMAGE * channels <= length


def _comes_first(channels: int, size: list[int]) -> bool:
    """Whether the first number is a likelier count of channels than the last."""
    if len(size) > 1 and size[-1] == size[-2]:
        return True
    return channels < size[-1] and (channels <= _FEW_CHANNELS or channels != size[0])


def _ambiguity(shape: list[int], stated: int | None) -> str:
    """Says what to write in place of a shape, for each thing that it may stand for."""
    if stated and not 0 <= len(shape) - stated <= 2 and len(shape) > 1:
        return f"`input` has {len(shape)} numbers, but the layers are {stated}-dimensional"
    options = [option for count in ([stated] if stated else DEFAULT_AXES) for option in _options(shape, count, stated)]
    likely = [option for option in options if min(option.size) > _FEW_CHANNELS] or options
    likely.sort(key=lambda option: option.batch)
    return f"the numbers in `input` do not tell which is what. Write {listing(likely, 'or')}"


@dataclass(frozen=True)
class _Option:
    channels: int | None
    size: list[int]
    meaning: str
    batch: int = 1

    def __str__(self) -> str:
        channels = f"channels: {self.channels}, " if self.channels else ""
        batch = f" (in a batch of {self.batch})" * (self.batch > 1)
        return f"`input: {{{channels}size: {self.size}}}` for {self.meaning}{batch}"


def _options(shape: list[int], count: int, stated: int | None) -> Iterator[_Option]:
    kind, spare = "an input" if stated else _KINDS[count], len(shape) - count
    if (spare == 0 or len(shape) == 1) and (stated or count < 3):
        yield _Option(None, shape * count if spare else shape, f"{kind} of that size")
    elif spare in (1, 2):
        first, *middle, last = shape[-count - 1 :]
        batch = shape[0] if spare == 2 else 1
        yield _Option(first, [*middle, last], kind, batch)
        if first != last and not _comes_first(first, [*middle, last]):
            yield _Option(last, [first, *middle], f"{kind} with its channels last", batch)
