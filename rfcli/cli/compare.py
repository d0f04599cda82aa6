"""`rfcli compare`: networks side by side."""

from typing import Annotated

import typer

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import remark, show
from rfcli.project.jobs import Job


@options.for_targets(without="rate spacing")
def command(
    flags: Job,
    targets: Annotated[list[str], typer.Argument(metavar="TARGET", help="Targets, or saved JSON reports.")],
    fail_on_change: Annotated[bool, typer.Option("--fail-on-change", help="Exit 1 if they differ.")] = False,
    form: options.Format = options.TextOrJson.text,
) -> int:
    """Set networks side by side, and show where they part.

    \b
    rfcli compare resnet18 resnet50
    rfcli compare baseline.json model.py:Net --fail-on-change
    """
    from rfcli.tools.compare import comparison, doubt_about, print_comparison

    result = comparison(options.jobs_for(targets, flags))
    show(form, result, print_comparison)
    if fail_on_change and (doubt := doubt_about(result)):
        remark(doubt)
    return CHECK_FAILED if fail_on_change and (result["changed"] or doubt) else 0
