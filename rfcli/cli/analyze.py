"""`rfcli analyze`: what each layer sees."""

import sys
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import Run
from rfcli.project.jobs import Job
from rfcli.report.data import to_json
from rfcli.report.markdown import to_markdown
from rfcli.report.rows import View
from rfcli.report.screen import Screen
from rfcli.report.spreadsheet import to_csv
from rfcli.report.terminal import print_analysis


class AnalyzeFormat(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"
    markdown = "markdown"


@options.for_targets()
def command(
    flags: Job,
    targets: options.Targets,
    every_layer: Annotated[bool, typer.Option("--all", help="Show every layer and every finding.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, metavar="N", help="Roll rows up to modules N deep.")] = None,
    from_layer: options.From = None,
    object_size: options.ObjectSize = None,
    target: options.Target = None,
    max_lookahead: options.MaxLookahead = None,
    lookahead: options.Lookahead = None,
    horizon: options.Horizon = None,
    order: options.RasterOrder = None,
    blind_spot: options.BlindSpot = None,
    padded: options.Padded = None,
    form: Annotated[AnalyzeFormat, options.format_option()] = AnalyzeFormat.text,
) -> int:
    """Show each layer's field, jump, holes and lookahead.

    \b
    rfcli analyze vgg16 --object 150
    rfcli analyze model.py:Net --shape 1,4,1024 --rate 16kHz --depth 2
    """
    expected = options.with_questions(
        replace(flags.expected, target=target, from_layer=from_layer),
        max_lookahead=max_lookahead,
        lookahead=lookahead,
        horizon=horizon,
        order=order,
        blind_spot=blind_spot,
        padded=padded,
    )
    flags = replace(flags, expected=expected)
    jobs, view = options.jobs_for(targets, flags), View(every_layer, depth, is_brief=form is AnalyzeFormat.text)
    run = Run()
    done = run.each(jobs, lambda job: job.verdict(enforced=False, object_size=object_size))
    if form is AnalyzeFormat.csv:
        verdicts = [verdict for _, verdict in done]
        print(to_csv(verdicts, view) if verdicts else "", end="")
    for index, (_, verdict) in enumerate(done):
        if form is AnalyzeFormat.json:
            print(to_json(verdict, depth))
            continue
        print(end="\n" * bool(index))
        if form is AnalyzeFormat.markdown:
            print(to_markdown(verdict, view), end="")
        else:
            print_analysis(Screen(sys.stdout), verdict, view)
    return run.status
