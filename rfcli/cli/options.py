"""The options that commands share, and the parsers for their values."""

import ast
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, TypeVar

import typer

from rfcli.tracing_options import TraceOptions
from rfcli.units import Length, parse_length, parse_rate

T = TypeVar("T")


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
        raise typer.BadParameter(f"expected sizes above 0, such as 1,3,224,224, got {text!r}", param_hint="--shape")
    return tuple(map(int, parts))


def _parse_arg(text: str) -> tuple[str, object]:
    """A Python literal, or else plain text, so that `norm=layer` needs no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise typer.BadParameter(f"expected NAME=VALUE, such as channels=4, got {text!r}", param_hint="--arg")
    try:
        return key, ast.literal_eval(re.sub(r"\b(true|false)\b(?!['\"])", lambda word: word[0].title(), value))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return key, value


def trace_options(
    shape: list[str] | None, layout: list[str] | None, dtype: list[str] | None, arg: list[str] | None
) -> TraceOptions:
    return TraceOptions(
        tuple(map(_parse_shape, shape or ())),
        tuple(letters.upper() for letters in layout or ()),
        tuple(dtype or ()),
        tuple(map(_parse_arg, arg or ())),
    )


Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...",
        help="A spec file, - for standard input, a torchvision name, timm:NAME, file.py:NAME or package.module:NAME.",
    ),
]
Layer = Annotated[str | None, typer.Option(metavar="NAME", help="Report this layer or module in place of the output.")]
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


def _for_models(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="PyTorch models")


Shape = Annotated[list[str] | None, _for_models("SIZES", "The whole input shape, such as 1,4,128. One per input.")]
Layout = Annotated[
    list[str] | None,
    _for_models("LETTERS", "Its dimensions: N batch, C channel, T time, D H W space. Such as NTC."),
]
Dtype = Annotated[list[str] | None, _for_models("TYPE", "Its element type, such as int64.")]
Arg = Annotated[list[str] | None, _for_models("NAME=VALUE", "An argument for the model's constructor.")]
