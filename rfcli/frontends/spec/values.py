"""The kinds of value in a spec, and the ways that people type them."""

import re
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator

from rfcli import network
from rfcli.frontends.spec.limits import MAX_KERNEL, MAX_NUMBER
from rfcli.units import ByInput, Length, parse_horizons, parse_length, parse_lookaheads, parse_rate

T = TypeVar("T")


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def split_axes(value: Any) -> Any:
    """Splits `3x3`, `(3, 3)` and `3, 3` into a list. A bare `1,000` stays whole, to be refused as ambiguous."""
    if not isinstance(value, str) or re.fullmatch(r"\d+(,\d+)+|0x.*", value):
        return value
    bracketed = value.startswith("(") and value.endswith(")")
    parts = re.split(r"\s*[,×]\s*|(?<=\d)\s*[xX]\s*(?=\d)", value[1:-1].strip(" ,") if bracketed else value)
    return parts if bracketed or len(parts) > 1 else value


def _padding_mode(value: Any) -> Any:
    return "zeros" if _lower(value) in ("constant", "zero") else _lower(value)


def _resample_mode(value: Any) -> Any:
    return re.sub(r"^(bi|tri)", "", value.lower()) if isinstance(value, str) else value


def _padding(value: Any) -> Any:
    value = split_axes(value)
    if isinstance(value, list):
        return [_padding(part) for part in value]
    return _lower(value)


Count = Annotated[int, Field(gt=0, le=MAX_NUMBER)]
Amount = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
Signed = Annotated[int, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
Word = Annotated[T, BeforeValidator(_lower)]
Rate = Annotated[Fraction, PlainValidator(lambda value: parse_rate(str(value)), json_schema_input_type=str | float)]
Span = Annotated[Length, PlainValidator(lambda value: parse_length(str(value)), json_schema_input_type=str | int)]
Lookaheads = Annotated[ByInput, PlainValidator(parse_lookaheads, json_schema_input_type=str | int)]
Horizons = Annotated[ByInput, PlainValidator(parse_horizons, json_schema_input_type=str | int)]
Scale = Annotated[Fraction, Field(gt=0, le=MAX_KERNEL)]

PerAxis = Annotated[T | Annotated[list[T], Field(min_length=1, max_length=3)], BeforeValidator(split_axes)]
"""One value for every axis, or a list with one per axis."""
Kernel = PerAxis[Annotated[int, Field(gt=0, le=MAX_KERNEL)]]

_TypedPaddingMode = Literal[network.PaddingMode, "constant"]
PaddingMode = Annotated[network.PaddingMode, BeforeValidator(_padding_mode, json_schema_input_type=_TypedPaddingMode)]
_ResampleMode = Literal["nearest", "nearest-exact", "linear", "cubic"]
_TypedResampleMode = Literal[_ResampleMode, "bilinear", "trilinear", "bicubic"]
ResampleMode = Annotated[_ResampleMode, BeforeValidator(_resample_mode, json_schema_input_type=_TypedResampleMode)]
PaddingWord = Literal["valid", "same", "causal"]
Pair = Annotated[list[T], Field(min_length=2, max_length=2)]
Sides = Annotated[T | list[T | Pair[T]], BeforeValidator(_padding)]
Padding = Annotated[Amount | PaddingWord | list[Amount | PaddingWord | Pair[Amount]], BeforeValidator(_padding)]
