"""The commands."""

from enum import Enum
from typing import Annotated

import typer

from rfcli import api
from rfcli.cli import options
from rfcli.cli.running import Terminal, running
from rfcli.errors import RfcliError, suggest
from rfcli.report import Report, View
from rfcli.report.data import to_json
from rfcli.report.markdown import to_markdown
from rfcli.report.spreadsheet import to_csv
from rfcli.report.terminal import print_analysis, print_check
from rfcli.targets import load_network

app = typer.Typer(
    help="Tells what each layer of a neural network sees, and whether it reads the future.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class AnalyzeFormat(str, Enum):
    text = "text"
    json = "json"
    csv = "csv"
    markdown = "markdown"


class CheckFormat(str, Enum):
    text = "text"
    json = "json"


@app.command()
def analyze(
    targets: options.Targets,
    layer: options.Layer = None,
    every_layer: Annotated[bool, typer.Option("--all", help="Show every layer, with its cost.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, metavar="N", help="Roll rows up to modules N deep.")] = None,
    object_size: options.ObjectSize = None,
    target: options.Target = None,
    rate: options.Rate = None,
    form: Annotated[AnalyzeFormat, typer.Option("--format", case_sensitive=False)] = AnalyzeFormat.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Show each layer's receptive field, jump, holes and lookahead."""
    tracing, view = options.trace_options(shape, layout, dtype, arg), View(every_layer, depth)

    def report_on(name: str) -> Report:
        network = load_network(name, tracing)
        return api.analyze(network, layer=layer, rate=rate, target=target, object_size=object_size)

    with running() as run:
        reports = run.reports(targets, report_on)
        if form is AnalyzeFormat.csv:
            found = list(reports)
            print(to_csv(found, view) if found else "", end="")
        for index, report in enumerate(reports):
            if form is AnalyzeFormat.json:
                print(to_json(report, depth))
                continue
            print(end="\n" * bool(index))
            if form is AnalyzeFormat.markdown:
                print(to_markdown(report, view), end="")
            else:
                print_analysis(Terminal(), report, view)


@app.command()
def check(
    targets: options.Targets,
    target: options.Target = None,
    causal: Annotated[
        bool | None,
        typer.Option("--causal/--no-causal", help="Fail on reading the future. On where there is a time axis."),
    ] = None,
    no_holes: Annotated[bool, typer.Option("--no-holes", help="Fail on holes in the field.")] = False,
    layer: options.Layer = None,
    rate: options.Rate = None,
    form: Annotated[CheckFormat, typer.Option("--format", case_sensitive=False)] = CheckFormat.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Exit 1 if a network reads the future or sees too little."""
    tracing = options.trace_options(shape, layout, dtype, arg)

    def report_on(name: str) -> Report:
        network = load_network(name, tracing)
        return api.check(network, layer=layer, rate=rate, target=target, causal=causal, no_holes=no_holes)

    with running() as run:
        for report in run.reports(targets, report_on):
            if form is CheckFormat.json:
                print(to_json(report))
            else:
                print_check(Terminal(), report)


@app.command("list")
def list_models(
    part: Annotated[str, typer.Argument(metavar="[TEXT]", help="Only the names that contain this.")] = "",
) -> None:
    """Show the names of the torchvision models."""
    from rfcli.trace.zoo import model_names

    names = [name for name in model_names() if part.lower() in name]
    if not names:
        raise RfcliError(f"no model name contains {part!r}.{suggest(part, model_names())}")
    with running():
        print("\n".join(names))
