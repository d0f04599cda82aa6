"""The gate, and the commands that go with it."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.running import Run, remark, running
from rfcli.config import find_config
from rfcli.errors import Place, RfcliError
from rfcli.expectations import Expectations, Ignore
from rfcli.fixing import checked_after_fixes
from rfcli.jobs import Job
from rfcli.report import Report
from rfcli.report.annotations import annotations, error_annotation
from rfcli.report.data import to_json
from rfcli.report.explain import explanation, overview
from rfcli.report.terminal import print_check
from rfcli.rules import rule_named
from rfcli.targets import file_of
from rfcli.units import Length


class CheckFormat(StrEnum):
    text = "text"
    json = "json"
    github = "github"
    sarif = "sarif"


def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET", help=options.TARGET_HELP)] = None,
    target: options.Target = None,
    max_rf: Annotated[Length | None, options.length_option("The largest receptive field.")] = None,
    causal: Annotated[
        bool | None,
        typer.Option("--causal/--no-causal", help="Fail on reading the future. On where there is a time axis."),
    ] = None,
    max_lookahead: options.MaxLookahead = None,
    chunk: Annotated[Length | None, options.length_option("The signal arrives this much at a time.")] = None,
    no_holes: Annotated[
        bool | None, typer.Option("--no-holes/--allow-holes", help="Fail on holes in the field.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="RULE:LAYER", help="Ignore a rule at a layer.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Write the padding fixes into each spec.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what --fix would change, and write nothing.")] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this in place of pyproject.toml.")] = None,
    layer: options.Layer = None,
    rate: options.Rate = None,
    form: Annotated[CheckFormat, options.format_option()] = CheckFormat.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Exit 1 if a network reads the future or sees too little.

    With no TARGET, it checks those that [tool.rfcli] in pyproject.toml lists.

    \b
    rfcli check detector.yaml --target 300ms
    rfcli check model.py:Net --shape 1,1,16000 --rate 16kHz --max-lookahead 20ms
    """
    if diff and form is not CheckFormat.text:
        raise RfcliError("--diff prints a patch, so it takes no --format")
    ignores = tuple(map(_ignore, ignore or ()))
    expected = Expectations(layer, causal, max_lookahead, chunk, target, max_rf, no_holes, ignores)
    flags, found = options.flagged(shape, layout, dtype, arg, rate, expected), find_config(config)
    jobs = found.completed(targets, flags) if targets else [flags.over(job) for job in found.jobs]
    if not jobs:
        raise RfcliError("nothing to check: name a TARGET, or list targets under [tool.rfcli] in pyproject.toml")

    def work(job: Job) -> Report:
        if not (fix or diff):
            return job.report(enforced=True)
        outcome = checked_after_fixes(job, write=not diff)
        sys.stdout.write(outcome.patch * diff)
        remark(outcome.summary)
        return outcome.report

    with running() as run:
        reports = []
        for job, report in run.each(jobs, work):
            reports.append((report, _place(job)))
            run.require(report.passed)
            if not diff:
                _print(run, form, *reports[-1])
        _finish(run, form, reports)
        if not targets and not run.status and all(report.gate.asks_nothing for report, _ in reports):
            problem = "nothing was checked: no target has a time axis, a target, a max-rf or no-holes"
            raise RfcliError(problem, Place(found.file or "pyproject.toml"))


def _ignore(text: str) -> Ignore:
    rule, _, layers = text.partition(":")
    if not layers:
        raise typer.BadParameter(f"expected RULE:LAYER, such as holes:aspp, got {text!r}", param_hint="--ignore")
    return Ignore(rule, layers)


def _place(job: Job) -> Place:
    """For what has no line of its own."""
    return job.listed_at or Place(file_of(job.model) or job.model)


def _print(run: Run, form: CheckFormat, report: Report, place: Place) -> None:
    if form is CheckFormat.text:
        print_check(run.screen, report)
    elif form is CheckFormat.json:
        print(to_json(report))
    elif form is CheckFormat.github:
        print("\n".join(annotations(report, place)))


def _finish(run: Run, form: CheckFormat, reports: list[tuple[Report, Place]]) -> None:
    errors = [(error, _place(job)) for job, error in run.broken]
    if form is CheckFormat.sarif:
        from rfcli.report.sarif import to_sarif

        print(to_sarif(reports, errors))
    for error, place in errors if form is CheckFormat.github else ():
        print(error_annotation(error, place))


def explain(
    rule: Annotated[str | None, typer.Argument(metavar="RULE", help="Without it, list the rules.")] = None,
) -> None:
    """Say what a rule finds and why, with an example."""
    with running():
        print(explanation(rule_named(rule)) if rule else overview())


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from rfcli.spec.json_schema import json_schema

    with running():
        print(json.dumps(json_schema(), indent=2))
