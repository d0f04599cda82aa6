"""Parses rates, spacings and lengths, and formats numbers for display."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})(?:e([+-]?\d{1,2}))?\s*([a-zµ]*)\s*", re.I)
_HERTZ = {"": 1, "hz": 1, "k": 1000, "khz": 1000, "mhz": 10**6}
_SECONDS = {"s": Fraction(1), "sec": Fraction(1), "ms": Fraction(1, 1000), "min": Fraction(60)} | {
    unit: Fraction(1, 10**6) for unit in ("us", "µs")
}
_MILLIMETRES = {"mm": Fraction(1), "cm": Fraction(10), "um": Fraction(1, 1000), "µm": Fraction(1, 1000)}
_THOUSANDS = re.compile(r"(\d,\d{3}|\d+,0\d\d)\D*")
"""Matches what is more likely one number, such as 1,500, than one for each of two axes, such as 64,128."""
_SAMPLES = {"sample", "samples"}
_POSITIONS = {"", "px", "pixels", "voxels", "frame", "frames", *_SAMPLES}


class FrameRate(Fraction):
    """The rate of an input whose steps are frames, as a spectrogram's are."""

    hop: int
    """The number of samples from one frame to the next."""

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__()[:2], vars(self)


@dataclass(frozen=True)
class Length:
    """A length as the user typed it: a number of input positions, of samples, of seconds, or of millimetres."""

    amount: Fraction
    in_seconds: bool = False
    in_samples: bool = False
    """Whether the unit was typed as "samples", so that the amount is not a number of frames."""
    in_millimetres: bool = False

    def positions(self, rate: Fraction | None) -> Fraction:
        """Converts the length to input positions. A duration without a rate comes to 0."""
        if self.in_samples and isinstance(rate, FrameRate):
            return self.amount / rate.hop
        return self.amount * (rate or 0) if self.in_seconds else self.amount


class AxisLengths(int):
    """A number of positions for each axis, or None where none is asked for. As a number, it is the largest."""

    by_axis: tuple[int | None, ...]

    @classmethod
    def of(cls, by_axis: Sequence[int | None]) -> "AxisLengths":
        lengths = cls(max(filter(None, by_axis)))
        lengths.by_axis = tuple(by_axis)
        return lengths


Extent = Length | tuple[Length, ...]
"""One length, or one for each axis."""
Spacing = tuple[Fraction, ...]
"""The millimetres from one position to the next: one value, or one for each axis other than time."""
ByInput = tuple[tuple[str | None, Length | None], ...]
"""Lengths with the input that each is for, or None for all inputs. In place of a length, None is `any`."""


def parse_rate(text: str) -> Fraction:
    """Parses samples per second. With a hop, as in 16kHz/256, returns frames per second."""
    samples, slash, hop = text.partition("/")
    amount, unit = _split(samples)
    if not amount or unit not in _HERTZ or samples.strip().endswith("mHz"):
        raise ValueError(f"expected samples per second above 0, such as 1000 or 16kHz, got {text!r}")
    if not slash:
        return amount * _HERTZ[unit]
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,11}\s*", hop):
        raise ValueError(f"expected a hop of whole samples after the slash, as in 16kHz/256, got {text!r}")
    rate = FrameRate(amount * _HERTZ[unit], int(hop))
    rate.hop = int(hop)
    return rate


def written_rate(rate: Fraction) -> int | float | str | None:
    """Returns a rate in the form that a spec uses."""
    return f"{number(rate * rate.hop)}/{rate.hop}" if isinstance(rate, FrameRate) else number(rate)


def parse_length(text: str) -> Length:
    amount, unit = _split(text)
    if amount and unit in _SECONDS:
        return Length(amount * _SECONDS[unit], in_seconds=True)
    if amount and unit in _POSITIONS and amount.denominator == 1:
        return Length(amount, in_samples=unit in _SAMPLES)
    raise ValueError(f"expected a whole number above 0 or a duration, such as 300 or 300ms, got {text!r}")


def parse_extent(given: object) -> Extent:
    """Parses one length or one for each axis, as a text or a list. A length may be in millimetres.

    >>> [(int(length.amount), length.in_millimetres) for length in parse_extent("30,2cm,20mm")]
    [(30, True), (20, True), (20, True)]
    """

    def parse(text: str) -> Length:
        amount, unit = _split(text)
        if amount and unit in _MILLIMETRES:
            return Length(amount * _MILLIMETRES[unit], in_millimetres=True)
        try:
            return parse_length(text)
        except ValueError:
            kinds = "a whole number above 0 or a duration, such as 300 or 300ms, or a length such as 20mm"
            raise ValueError(f"expected {kinds}, got {given!r}") from None

    if isinstance(given, str) and _THOUSANDS.fullmatch(given.strip()):
        raise ValueError(f"expected one length such as 1500, or two such as 1x500; {given!r} may be either")
    first, *others = map(parse, _values(given))
    return (first, *others) if others else first


def parse_spacing(given: object) -> Spacing:
    """Parses millimetres per position, as a text or a list.

    >>> [float(value) for value in parse_spacing("3x0.8x0.8mm")]
    [3.0, 0.8, 0.8]
    """
    spacing = []
    for amount, unit in map(_split, _values(given)):
        if not amount or unit not in ("", *_MILLIMETRES):
            raise ValueError(f"expected millimetres above 0, such as 0.8 or 3,0.8,0.8, got {given!r}")
        spacing.append(amount * _MILLIMETRES[unit or "mm"])
    return tuple(spacing)


def _values(given: object) -> list[str]:
    """Splits a value for each axis. Millimetres after the last also go for each bare number before it."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    values = re.split(r"[,×]|(?<![pPoO])[xX]", text.strip("()[] "))
    _, unit = _split(values[-1])
    return [value + unit if unit in _MILLIMETRES and not _split(value)[1] else value for value in values]


def parse_budget(text: str) -> Length:
    """Parses a length that may be 0."""
    amount, unit = _split(text)
    return Length(Fraction(0)) if amount == 0 and unit in {*_SECONDS, *_POSITIONS} else parse_length(text)


def parse_lookaheads(given: object) -> ByInput:
    """Parses [INPUT=]N, where N may be below 0, or `any` for one input. Takes one such text, a list or a mapping.

    >>> [(name, length and int(length.amount)) for name, length in parse_lookaheads(["2", "answers=-1", "date=any"])]
    [(None, 2), ('answers', -1), ('date', None)]
    """

    def signed(text: str) -> Length:
        is_negative = text.lstrip().startswith(("-", "−"))
        try:
            length = parse_budget(text.lstrip()[1:] if is_negative else text)
        except ValueError:
            raise ValueError(f"expected a whole number or a duration, such as 0, -1 or 20ms, got {text!r}") from None
        return replace(length, amount=-length.amount) if is_negative else length

    return _by_input(given, signed)


def parse_horizons(given: object) -> ByInput:
    return _by_input(given, parse_length)


def _by_input(given: object, parse: Callable[[str], Length]) -> ByInput:
    if isinstance(given, Mapping):
        given = [f"{name}={value}" for name, value in given.items()]
    lengths: dict[str | None, Length | None] = {}
    for text in map(str, given if isinstance(given, list | tuple) else [given]):
        name, equals, value = (part.strip() for part in text.rpartition("="))
        is_any = value.lower() == "any"
        if (equals or is_any) and not name:
            raise ValueError(f"expected INPUT={value}, with the name of the input, got {text!r}")
        if (name or None) in lengths:
            raise ValueError(f"it is given twice for {name or 'all inputs'}")
        lengths[name or None] = None if is_any else parse(value)
    if not lengths:
        raise ValueError("expected at least one length")
    return tuple(lengths.items())


def milliseconds(samples: int | Fraction, rate: Fraction) -> float:
    return float(samples * 1000 / rate)


def millimetres(positions: int | Fraction, spacing: Fraction) -> float:
    return float(positions * spacing)


def number(value: Fraction | None) -> int | float | None:
    """Converts a fraction to an int if it is whole, and otherwise to a float."""
    if value is None:
        return None
    return int(value) if value.denominator == 1 else float(value)


def decimal(value: float) -> str:
    """Formats a number to three significant digits or more, without an exponent or rounding of the whole part."""
    places = 2
    while 0 < abs(value) < 10 ** (2 - places):
        places += 1
    return f"{value:.{places}f}".rstrip("0").rstrip(".")


def _split(text: str) -> tuple[Fraction | None, str]:
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None, ""
    return Fraction(match[1]) * Fraction(10) ** int(match[2] or 0), match[3].lower()


def counted(count: int | Fraction, noun: str) -> str:
    """Returns the count followed by the noun in singular or plural, as in "3 layers"."""
    return f"{count} {noun}{'' if -1 <= count <= 1 and count else 's'}"


def step_name(rate: Fraction | None) -> str:
    """Returns the name of one time step at this rate: "frame" or "sample"."""
    return "frame" if isinstance(rate, FrameRate) else "sample"
