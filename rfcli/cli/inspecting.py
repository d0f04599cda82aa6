"""The commands that describe a network."""

from enum import StrEnum
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.running import remark, running
from rfcli.errors import RfcliError, suggest
from rfcli.expectations import Expectations
from rfcli.files import check_writable, write_file
from rfcli.report import View
from rfcli.report.data import to_json
from rfcli.report.markdown import to_markdown
from rfcli.report.spreadsheet import to_csv
from rfcli.report.terminal import print_analysis


class AnalyzeFormat(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def analyze(
    targets: options.Targets,
    layer: options.Layer = None,
    every_layer: Annotated[bool, typer.Option("--all", help="Show every layer, with its cost.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, metavar="N", help="Roll rows up to modules N deep.")] = None,
    object_size: options.ObjectSize = None,
    target: options.Target = None,
    rate: options.Rate = None,
    form: Annotated[AnalyzeFormat, options.format_option()] = AnalyzeFormat.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Show each layer's field, jump, holes and lookahead.

    \b
    rfcli analyze vgg16 --object 150
    rfcli analyze model.py:Net --shape 1,4,1024 --rate 16kHz --depth 2
    """
    flags = options.flagged(shape, layout, dtype, arg, rate, Expectations(layer, target=target))
    jobs, view = options.jobs_for(targets, flags), View(every_layer, depth)
    with running() as run:
        done = run.each(jobs, lambda job: job.report(enforced=False, object_size=object_size))
        if form is AnalyzeFormat.csv:
            found = [report for _, report in done]
            print(to_csv(found, view) if found else "", end="")
        for index, (_, report) in enumerate(done):
            if form is AnalyzeFormat.json:
                print(to_json(report, depth))
                continue
            print(end="\n" * bool(index))
            if form is AnalyzeFormat.markdown:
                print(to_markdown(report, view), end="")
            else:
                print_analysis(run.screen, report, view)


def export(
    target: options.OneTarget,
    output: options.Output = None,
    force: options.Force = False,
    rate: options.Rate = None,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Write a model as a spec, or a spec as a PyTorch module.

    The file's ending, .yaml or .py, says which. Without -o the other form goes to standard output.

    \b
    rfcli export model.py:Net --shape 1,4,1024 -o net.yaml
    rfcli export net.yaml -o model.py
    """
    from rfcli.export import exported

    if output:
        check_writable(output, overwrite=force, endings=(".yaml", ".yml", ".py"))
    job = options.job_for(target, options.flagged(shape, layout, dtype, arg, rate, Expectations()))
    text = exported(job, output)
    with running():
        if output:
            write_file(output, text.encode())
            remark(f"Wrote {output}.")
        else:
            print(text, end="")


def list_models(
    part: Annotated[str, typer.Argument(metavar="TEXT", help="Only the names that contain this.")] = "",
) -> None:
    """Show the names of the torchvision models."""
    from rfcli.harness.zoo import model_names

    names = [name for name in model_names() if part.lower() in name]
    if not names:
        raise RfcliError(f"no model name contains {part!r}.{suggest(part, model_names())}")
    with running():
        print("\n".join(names))
