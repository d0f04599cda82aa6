"""The table of commands."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from rfcli.cli.running import running
from rfcli.version import VERSION

_COMMANDS = {
    "analyze": "inspecting.analyze",
    "check": "gating.check",
    "verify": "measuring.verify",
    "show": "drawing.show",
    "plot": "drawing.plot",
    "erf": "measuring.erf",
    "design": "deciding.design",
    "compare": "deciding.compare",
    "tile": "deciding.tile",
    "locate": "deciding.locate",
    "export": "inspecting.export",
    "explain": "gating.explain",
    "schema": "gating.schema",
    "list": "inspecting.list_models",
}
_EXAMPLES = """\b
Examples:
  rfcli analyze resnet50
  rfcli check detector.yaml --target 300ms
  rfcli check model.py:Net --shape 1,4,1024
  rfcli show vgg16"""


def _print_version(asked: bool) -> None:
    if asked:
        with running():
            print(f"rfcli {VERSION}")


def _rfcli(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Tells what each layer of a neural network sees, and whether it reads the future."""


def run_command() -> None:
    app = typer.Typer(
        callback=_rfcli,
        epilog=_EXAMPLES,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich would double the time that --help takes.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Building a command takes time, so the others are left out when one is named.
    for name in _COMMANDS.keys() & set(sys.argv[1:2]) or _COMMANDS:
        module, function = _COMMANDS[name].split(".")
        app.command(name)(getattr(import_module(f"rfcli.cli.{module}"), function))
    app(prog_name="rfcli")
