"""`rfcli check`: the gate."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import Run, logging_runs, remark
from rfcli.errors import Place, RfcliError
from rfcli.expectations import Expectations, Ignore
from rfcli.project.config import find_config
from rfcli.project.jobs import Job
from rfcli.project.targets import file_of
from rfcli.report.data import to_json
from rfcli.report.github import annotations, error_annotation
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_check, print_pass
from rfcli.rules import Verdict
from rfcli.units import Length


class CheckFormat(StrEnum):
    text = "text"
    json = "json"
    github = "github"
    sarif = "sarif"


@options.for_targets()
def command(
    flags: Job,
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET", help=options.TARGET_HELP)] = None,
    from_layer: options.From = None,
    target: options.Target = None,
    max_rf: options.MaxRf = None,
    causal: Annotated[
        bool | None,
        typer.Option("--causal/--no-causal", help="Fail on reading the future. On where there is a time axis."),
    ] = None,
    max_lookahead: options.MaxLookahead = None,
    lookahead: options.Lookahead = None,
    horizon: options.Horizon = None,
    order: options.RasterOrder = None,
    blind_spot: options.BlindSpot = None,
    padded: options.Padded = None,
    max_latency: Annotated[Length | None, options.length_option("The longest that an output may wait.")] = None,
    min_length: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="A model never gets a shorter input than this.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Judge a model on inputs up to this long.")
    ] = None,
    chunk: options.Chunk = None,
    no_holes: Annotated[
        bool | None, typer.Option("--no-holes/--allow-holes", help="Fail on holes in the field.")
    ] = None,
    segments: Annotated[
        str | None, typer.Option(metavar="LENGTHS", help="The input packs documents or clips, such as 20,12,32.")
    ] = None,
    against: options.Streaming = None,
    against_arg: options.AgainstArg = None,
    against_call_arg: options.AgainstCallArg = None,
    prompt: options.Prompt = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="RULE:LAYER", help="Ignore a rule at a layer.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Write the padding fixes into each spec.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what --fix would change, and write nothing.")] = False,
    in_full: Annotated[bool, typer.Option("--all", help="Show every finding, also of targets that pass.")] = False,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this in place of pyproject.toml.")] = None,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Log each run of a model, and why.")] = False,
    form: Annotated[CheckFormat, options.format_option()] = CheckFormat.text,
) -> int:
    """Exit 1 if a network reads the future or sees too little.

    With no TARGET, it checks those that [tool.rfcli] in pyproject.toml lists.

    \b
    rfcli check detector.yaml --target 300ms
    rfcli check model.py:Net --shape 1,1,16000 --rate 16kHz --max-lookahead 20ms
    """
    if diff and form is not CheckFormat.text:
        raise RfcliError("--diff prints a patch, so it takes no --format")
    expected = Expectations(
        layer=flags.expected.layer,
        from_layer=from_layer,
        causal=causal,
        chunk=chunk,
        target=target,
        max_rf=max_rf,
        no_holes=no_holes,
        ignore=tuple(map(_ignore, ignore or ())),
        segments=None if segments is None else options.whole_numbers(segments, "--segments"),
        max_latency=max_latency,
        min_length=min_length,
        max_length=max_length,
    )
    expected = options.with_questions(
        expected,
        max_lookahead=max_lookahead,
        lookahead=lookahead,
        horizon=horizon,
        order=order,
        blind_spot=blind_spot,
        padded=padded,
    )
    streaming = options.against(against, against_arg, against_call_arg, prompt)
    flags, project_config = replace(flags, expected=expected, against=streaming), find_config(config)
    jobs = project_config.completed(targets, flags) if targets else [flags.over(job) for job in project_config.jobs]
    if not jobs:
        raise RfcliError("nothing to check: name a TARGET, or list targets under [tool.rfcli] in pyproject.toml")

    def work(job: Job) -> Verdict:
        if not (fix or diff):
            with logging_runs() if verbose else nullcontext():
                return job.verdict(enforced=True)
        from rfcli.tools.fix import checked_after_fixes  # It imports pydantic, which --help can do without.

        outcome = checked_after_fixes(job, write=not diff)
        sys.stdout.write(outcome.patch * diff)
        remark(outcome.summary)
        return outcome.verdict

    run = Run()
    verdicts = []
    for job, verdict in run.each(jobs, work):
        verdicts.append((verdict, _place(job)))
        run.status = max(run.status, 0 if verdict.passed else CHECK_FAILED)
        if not diff:
            _print(form, *verdicts[-1], in_full=in_full, is_alone=len(jobs) == 1)
    _finish(run, form, verdicts)
    if not targets and not run.status and all(verdict.gate.asks_nothing for verdict, _ in verdicts):
        problem = "nothing was checked: no target has a time axis, a target, a max-rf or no-holes"
        raise RfcliError(problem, Place(project_config.file or "pyproject.toml"))
    return run.status


def _ignore(text: str) -> Ignore:
    rule, _, layers = text.partition(":")
    if not layers:
        raise typer.BadParameter(f"expected RULE:LAYER, such as holes:aspp, got {text!r}", param_hint="--ignore")
    return Ignore(rule, layers)


def _place(job: Job) -> Place:
    """Returns the place to report for findings that have no line of their own."""
    return job.entry_at or Place(file_of(job.model) or job.model)


def _print(form: CheckFormat, verdict: Verdict, place: Place, *, in_full: bool, is_alone: bool) -> None:
    if form is CheckFormat.text and verdict.passed and not (in_full or is_alone):
        print_pass(Screen(sys.stdout), verdict)
    elif form is CheckFormat.text:
        print_check(Screen(sys.stdout), verdict, in_full=in_full)
    elif form is CheckFormat.json:
        print(to_json(verdict))
    elif form is CheckFormat.github:
        print("\n".join(annotations(verdict, place)))


def _finish(run: Run, form: CheckFormat, verdicts: list[tuple[Verdict, Place]]) -> None:
    errors = [(error, _place(job)) for job, error in run.broken]
    if form is CheckFormat.sarif:
        from rfcli.report.github import to_sarif

        print(to_sarif(verdicts, errors))
    for error, place in errors if form is CheckFormat.github else ():
        print(error_annotation(error, place))
