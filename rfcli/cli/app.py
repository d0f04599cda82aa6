"""The table of commands."""

from typing import Annotated

import typer

from rfcli import DISTRIBUTION
from rfcli.cli import deciding, drawing, gating, inspecting, measuring

app = typer.Typer(
    help="Tells what each layer of a neural network sees, and whether it reads the future.",
    epilog="""\b
Examples:
  rfcli analyze resnet50
  rfcli check detector.yaml --target 300ms
  rfcli check model.py:Net --shape 1,4,1024
  rfcli show vgg16""",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would double the time that --help takes.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rfcli {version(DISTRIBUTION)}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


for _command in (
    inspecting.analyze,
    gating.check,
    measuring.verify,
    drawing.show,
    drawing.plot,
    measuring.erf,
    deciding.design,
    deciding.compare,
    deciding.tile,
    deciding.locate,
    inspecting.export,
    gating.explain,
    gating.schema,
):
    app.command()(_command)
app.command("list")(inspecting.list_models)
