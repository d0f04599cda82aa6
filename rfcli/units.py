"""Rates and lengths as people type them, and numbers as they read them."""

import re
from dataclasses import dataclass
from fractions import Fraction

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})(?:e([+-]?\d{1,2}))?\s*([a-zµ]*)\s*", re.I)
_HERTZ = {"": 1, "hz": 1, "k": 1000, "khz": 1000, "mhz": 10**6}
_SECONDS = {"s": Fraction(1), "sec": Fraction(1), "ms": Fraction(1, 1000), "min": Fraction(60)} | {
    unit: Fraction(1, 10**6) for unit in ("us", "µs")
}
_POSITIONS = {"", "px", "pixels", "samples"}


@dataclass(frozen=True)
class Length:
    amount: Fraction
    in_seconds: bool = False

    def positions(self, rate: Fraction | None) -> Fraction:
        return self.amount * (rate or 0) if self.in_seconds else self.amount


def parse_rate(text: str) -> Fraction:
    amount, unit = _split(text)
    if not amount or unit not in _HERTZ or text.strip().endswith("mHz"):
        raise ValueError(f"expected samples per second above 0, such as 1000 or 16kHz, got {text!r}")
    return amount * _HERTZ[unit]


def parse_length(text: str) -> Length:
    amount, unit = _split(text)
    if amount and unit in _SECONDS:
        return Length(amount * _SECONDS[unit], in_seconds=True)
    if amount and unit in _POSITIONS and amount.denominator == 1:
        return Length(amount)
    raise ValueError(f"expected a whole number above 0 or a duration, such as 300 or 300ms, got {text!r}")


def parse_budget(text: str) -> Length:
    """Parses a length that may be 0."""
    amount, unit = _split(text)
    return Length(Fraction(0)) if amount == 0 and unit in {*_SECONDS, *_POSITIONS} else parse_length(text)


def milliseconds(samples: int | Fraction, rate: Fraction) -> float:
    return float(samples * 1000 / rate)


def number(value: Fraction | None) -> int | float | None:
    if value is None:
        return None
    return int(value) if value.denominator == 1 else float(value)


def decimal(value: float) -> str:
    """Writes three significant digits or more, and never an exponent or a rounded whole part."""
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
    return f"{count} {noun}{'' if -1 <= count <= 1 and count else 's'}"
