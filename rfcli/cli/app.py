"""The table of commands."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rfcli import __version__
from rfcli.cli.reports import with_status

_GROUPS = {
    "Inspect a network": ("analyze", "show", "plot", "erf", "locate", "compare"),
    "Test it": ("check", "verify"),
    "Build and run it": ("design", "stream", "tile", "export"),
    "Look things up": ("explain", "list", "schema"),
}
"""The commands, under their headings in --help. Each one is the function `command` in the file of that name."""
_COMMANDS = tuple(name for names in _GROUPS.values() for name in names)
_EXAMPLES = """\b
Examples:
  rfcli analyze resnet50
  rfcli check detector.yaml --target 300ms
  rfcli check model.py:Net --shape 1,4,1024
  rfcli show vgg16"""


class _GroupedCommands(TyperGroup):
    """Lists the commands under headings. typer can do that only with rich."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        widest = max(map(len, _COMMANDS))
        room = formatter.width - widest - 4  # The indent and the gap take 2 each.
        for heading, names in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(widest), self.commands[name].get_short_help_str(room)) for name in names]
                )


def _print_version(asked: bool) -> None:
    if asked:
        with_status(lambda: print(f"rfcli {__version__}"))()


def _rfcli(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Tells what each layer of a neural network sees, and whether it reads the future."""


def run_command() -> None:
    app = typer.Typer(
        cls=_GroupedCommands,
        callback=_rfcli,
        epilog=_EXAMPLES,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich would double the time that --help takes.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Building a command takes time, so the others are left out when one is named.
    for name in set(_COMMANDS) & set(sys.argv[1:2]) or _COMMANDS:
        app.command(name)(with_status(import_module(f"rfcli.cli.{name}").command))
    app(prog_name="rfcli")
