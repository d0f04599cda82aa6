"""The options that commands share, and the parsers for their values."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, TypeVar

import typer

from rfcli.tracing_options import TraceOptions
from rfcli.units import Length, parse_length, parse_rate

T = TypeVar("T")
_MODEL_PANEL = "PyTorch models"


def _parser(parse: Callable[[str], T]) -> Callable[[str], T]:
    def parsed(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parsed


def _parse_shape(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×\s]\s*", text.strip("()[] ").lower())
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
        raise typer.BadParameter(
            f"expected sizes above 0, such as 1,3,224,224, got {text!r}", param_hint="--shape"
        )
    return tuple(map(int, parts))


def trace_options(shape: str | None, layout: str | None) -> TraceOptions:
    return TraceOptions(None if shape is None else _parse_shape(shape), layout and layout.upper())


Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...", help="A spec file, - for a spec on standard input, or a torchvision name."
    ),
]
Layer = Annotated[
    str | None, typer.Option(metavar="NAME", help="Report this layer or module in place of the output.")
]
Rate = Annotated[
    Fraction | None,
    typer.Option(parser=_parser(parse_rate), metavar="HZ", help="Samples per second, such as 1000 or 16kHz."),
]
Target = Annotated[
    Length | None,
    typer.Option(
        parser=_parser(parse_length),
        metavar="LENGTH",
        help="The least receptive field, such as 300 or 300ms.",
    ),
]
ObjectSize = Annotated[
    Length | None,
    typer.Option(
        "--object",
        parser=_parser(parse_length),
        metavar="LENGTH",
        help="Say whether an object this wide is seen.",
    ),
]
Shape = Annotated[
    str | None,
    typer.Option(
        metavar="SIZES", help="The whole input shape, such as 1,3,224,224.", rich_help_panel=_MODEL_PANEL
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(
        metavar="LETTERS",
        help="The input's dimensions: N batch, C channel, T time, D H W space. Such as NCHT.",
        rich_help_panel=_MODEL_PANEL,
    ),
]
