"""The options that commands share, and the parsers for their values."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from rfcli.errors import RfcliError, listing
from rfcli.expectations import Expectations, OptionError, parsed_questions
from rfcli.model.options import Against, TraceOptions
from rfcli.network import Network
from rfcli.project.config import find_config
from rfcli.project.jobs import Job
from rfcli.project.lengths import positions
from rfcli.project.targets import is_spec
from rfcli.units import Length, parse_budget, parse_extent, parse_length, parse_rate, parse_spacing

T = TypeVar("T")


def parser(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parsing function so that its ValueError becomes a usage error."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parsed


def whole_numbers(text: str, option: str, least: int = 1) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×\s]\s*", text.strip("()[] ").lower())
    if not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) >= least for part in parts):
        raise typer.BadParameter(f"expected whole numbers from {least} up, got {text!r}", param_hint=option)
    return tuple(map(int, parts))


def per_axis(text: str | None, option: str, network: Network, *, durations: bool = True) -> list[int] | None:
    """Parses one position or length per axis, or one for all."""
    if text is None:
        return None
    parts = [parser(parse_budget)(part) for part in re.split(r"[,×]|(?<=\d)[xX]", text.strip("()[] "))]
    if len(parts) not in (1, len(network.axes)):
        raise RfcliError(f"{option} has {len(parts)} values, but {network.name} has the axes {listing(network.axes)}")
    parts *= len(network.axes) // len(parts)
    if any(part.in_seconds and not (durations and axis == network.time_axis) for axis, part in enumerate(parts)):
        raise RfcliError(f"{option} takes a duration only for the input's time axis")
    return [int(positions(network, part, option) or 0) for part in parts]


def _parse_arg(text: str, option: str) -> tuple[str, object]:
    """Parses NAME=VALUE. The value is a Python literal, or else plain text, so `norm=layer` needs no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise typer.BadParameter(f"expected NAME=VALUE, such as channels=4, got {text!r}", param_hint=option)
    try:
        return key, ast.literal_eval(re.sub(r"\b(true|false)\b(?!['\"])", lambda word: word[0].title(), value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if re.fullmatch(r"[\w.]+\(.*\)|[\[({].*[\w.]\(.*", value, re.DOTALL):
            problem = f"{value} looks like a call, and only literals are read. Write a function that builds the model"
            raise typer.BadParameter(f"{problem}, or put the text in quotes", param_hint=option) from None
        return key, value


def against(model: str | None, arg: list[str] | None, call_arg: list[str] | None, prompt: str | None) -> Against | None:
    """Builds the streaming target from --against and the arguments for it."""
    args = dict(_parse_arg(text, "--against-arg") for text in arg or ())
    return Against.of(model, args, dict(_parse_arg(text, "--against-call-arg") for text in call_arg or ()), prompt)


def jobs_for(targets: list[str], flags: Job) -> list[Job]:
    return find_config().completed(targets, flags)


def job_for(target: str, flags: Job) -> Job:
    first, *others = jobs_for([target], flags)
    if any(other.model != first.model for other in others):
        raise RfcliError(f"{target!r} names several models; give one of them, such as {first.model}", first.entry_at)
    return first


def with_from(flags: Job, from_layer: str | None) -> Job:
    return replace(flags, expected=replace(flags.expected, from_layer=from_layer))


def require_model(target: str, command: str) -> None:
    if is_spec(job_for(target, Job(None)).model):
        raise RfcliError(f"{command} runs a PyTorch model; `rfcli export {target} -o model.py` makes one of a spec")


def length_option(help: str, *names: str, parse: Callable[[str], object] = parse_length) -> Any:
    return typer.Option(*names, parser=parser(parse), metavar="LENGTH", help=help)


class TextOrJson(StrEnum):
    text = "text"
    json = "json"


class Order(StrEnum):
    raster = "raster"


class Side(StrEnum):
    left = "left"
    right = "right"


def with_questions(expected: Expectations, **options: Any) -> Expectations:
    """Returns the expectations with the options that say what an output may read."""
    try:
        return replace(expected, **parsed_questions(options))
    except OptionError as error:
        raise typer.BadParameter(error.problem, param_hint=f"--{error.key.replace('_', '-')}") from None


def format_option() -> Any:
    return typer.Option("--format", case_sensitive=False)


TARGET_HELP = (
    "A spec file, - for standard input, a torchvision name, timm:NAME, hf:NAME, a .pt2, .onnx or TorchScript file, "
    "file.py:NAME, package.module:NAME, or the name of a target in the config."
)
Targets = Annotated[list[str], typer.Argument(metavar="TARGET", help=TARGET_HELP)]
OneTarget = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]
Format = Annotated[TextOrJson, format_option()]
Rate = Annotated[
    Fraction | None,
    typer.Option(parser=parser(parse_rate), metavar="HZ", help="Such as 1000 or 16kHz; for frames, 16kHz/256."),
]
# These may also be a tuple of lengths, but typer takes no union.
Target = Annotated[
    Length | None,
    length_option("The least receptive field, such as 300, 300ms or 20mm; or one for each axis.", parse=parse_extent),
]
MaxRf = Annotated[Length | None, length_option("The largest receptive field.", parse=parse_extent)]
ObjectSize = Annotated[
    Length | None, length_option("The width of an object that should be seen.", "--object", parse=parse_extent)
]
MaxLookahead = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[INPUT=]N", help="Allow reading this far ahead, such as 20ms; -1 is strict, `any` frees an input."
    ),
]
Lookahead = Annotated[
    list[str] | None, typer.Option(metavar="[INPUT=]N", help="The newest tap is exactly this far ahead.")
]
Horizon = Annotated[
    list[str] | None, typer.Option(metavar="[INPUT=]N", help="A forecaster: no output reads the last N steps.")
]
RasterOrder = Annotated[Order | None, typer.Option(case_sensitive=False, help="Take the axes as one time, row by row.")]
BlindSpot = Annotated[
    bool | None, typer.Option("--blind-spot/--no-blind-spot", help="No output reads its own position.")
]
Padded = Annotated[
    Side | None, typer.Option(case_sensitive=False, help="Padding on this side must change no real step.")
]
Chunk = Annotated[Length | None, length_option("The signal arrives this much at a time.")]
Streaming = Annotated[str | None, typer.Option(metavar="TARGET", help="A streaming version that must equal the model.")]

AgainstArg = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for its constructor.")]
AgainstCallArg = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A plain value for its forward.")]
Prompt = Annotated[str | None, typer.Option(metavar="STEPS", help="The length of its first chunk; 1 for no prompt.")]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="NAME", help="Take this layer or module for the input, and skip what is before it."),
]
Output = Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write to this file.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the file if it exists.")]

_TARGET_OPTIONS = {
    "layer": Annotated[
        str | None, typer.Option(metavar="NAME", help="Report this layer or module in place of the output.")
    ],
    "rate": Rate,
    "spacing": Annotated[
        object,
        typer.Option(
            parser=parser(parse_spacing), metavar="MM", help="Millimetres per pixel, such as 0.8 or 3,0.8,0.8."
        ),
    ],
    "pick": Annotated[str | None, typer.Option(metavar="KEY", help="Judge only this key or index of the result.")],
    "method": Annotated[str | None, typer.Option(metavar="NAME", help="Call this method in place of forward.")],
    **{
        name: Annotated[list[str] | None, typer.Option(metavar=metavar, help=help)]
        for name, metavar, help in (
            ("shape", "[NAME=]SIZES", "A model's whole input shape, such as 1,4,128. One per input."),
            (
                "layout",
                "[NAME=]LETTERS",
                "Such as NTC: N batch, C channel, T time, F frequency, D H W space.",
            ),
            ("dtype", "[NAME=]TYPE", "Its element type, such as int64."),
            ("arg", "NAME=VALUE", "An argument for the model's constructor."),
            ("call_arg", "NAME=VALUE", "A plain value for its forward."),
            ("stand_in", "KERNEL=FILE:NAME", "A plain function to run in place of a GPU kernel."),
            ("state", "SIZES|IN=OUT", "Zeros for a streaming model, or a state of an ONNX step graph. One per state."),
        )
    },
    "hop": Annotated[
        str | None, typer.Option(metavar="STEPS", help="For chunks that overlap: the new steps in each of them.")
    ],
}


def for_targets(without: str = "") -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Adds the options that describe a target to a command, which gets them first, as a job with no model.

    `without` names the options that the command does not take.
    """

    def extend(command: Callable[..., T]) -> Callable[..., T]:
        @wraps(command)
        def extended(**given: Any) -> T:
            values = {name: given.pop(name, None) for name in _TARGET_OPTIONS}
            rate, expected = values.pop("rate"), Expectations(layer=values.pop("layer"))
            spacing = values.pop("spacing")
            args = dict(_parse_arg(text, "--arg") for text in values.pop("arg") or ())
            call_args = dict(_parse_arg(text, "--call-arg") for text in values.pop("call_arg") or ())
            tracing = TraceOptions.of(args=args, call_args=call_args, stand_ins=values.pop("stand_in"), **values)
            return command(Job(None, tracing, rate, expected, spacing=spacing), **given)

        added = (
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in _TARGET_OPTIONS.items()
            if name not in without.split()
        )
        _, *kept = signature(command).parameters.values()
        vars(extended)["__signature__"] = Signature([*kept, *added])
        return extended

    return extend
