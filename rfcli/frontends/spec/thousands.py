"""Finds a comma for thousands in a list of numbers. YAML reads `[1, 44,100]` as three numbers."""

import re

from rfcli.errors import Place, RfcliError

_GROUPED = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_WITH_LEADING_ZERO = re.compile(r"(?<![\w.])[1-9]\d{0,2},0\d\d(?:,\d{3})*(?![\w.])")
_SQUARE = re.compile(r"(.*,)?(\d{3}),\2")


def with_leading_zero(typed: str) -> str | None:
    """Finds a number such as 1,024, which nobody means for 1 and 24."""
    return match[0] if (match := _WITH_LEADING_ZERO.search(typed)) else None


def grouped_numbers(typed: str) -> list[str]:
    """Finds what may be a number with thousands. It has no space after its commas, unlike the rest of the list.

    >>> grouped_numbers("1, 44,100"), grouped_numbers("1,80,100"), grouped_numbers("1, 3,224,224")
    (['44,100'], [], [])
    """
    found = _GROUPED.findall(typed)
    return [number for number in found if number != typed.strip("() ") and not _SQUARE.fullmatch(number)]


def without_thousands(typed: str) -> str:
    """Returns the text with the commas taken out of its `grouped_numbers`."""
    numbers = grouped_numbers(typed)
    return _GROUPED.sub(lambda match: match[0].replace(",", "") if match[0] in numbers else match[0], typed)


def thousands_error(number: str, place: Place) -> RfcliError:
    groups = number.split(",")
    one, several = "".join(groups), ", ".join(str(int(group)) for group in groups)
    problem = f"`{number}` may be one number with a comma for thousands, or {len(groups)} numbers"
    return RfcliError(f"{problem}. Write `{one}` or `{several}`", place)
