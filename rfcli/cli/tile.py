"""`rfcli tile`: how to run a network in pieces."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import show
from rfcli.project.jobs import Job
from rfcli.project.targets import is_stock

if TYPE_CHECKING:
    from rfcli.analysis import Analysis
    from rfcli.tools.tile import MaskedWraps


@options.for_targets()
def command(
    flags: Job,
    target: options.OneTarget,
    size: Annotated[
        str | None, typer.Option("--tile", metavar="SIZE", help="The largest tile, such as 512 or 2s.")
    ] = None,
    form: options.Format = options.TextOrJson.text,
) -> None:
    """Say how to run a network in pieces, or live.

    \b
    rfcli tile unet.yaml --tile 512
    rfcli tile model.py:Vocoder --shape 1,80,64
    """
    from rfcli.tools.tile import print_tiles, tiles_record

    job = options.job_for(target, replace(flags, expected=replace(flags.expected, is_tiled=True)))
    analysis, wraps = _analysed(job.without_questions())
    analysis.network.require_same_axes("rfcli tile")
    record = tiles_record(analysis, options.per_axis(size, "--tile", analysis.network), wraps)
    show(form, record, partial(print_tiles, analysis))


def _analysed(job: Job) -> "tuple[Analysis, MaskedWraps]":
    from rfcli.tools.tile import has_rolls

    # The cache has a stock model's layer list, but a roll needs a further trace.
    if is_stock(job.model) and not has_rolls(analysis := job.analysis()):
        return analysis, {}
    with job.opened() as loaded:
        analysis = loaded.analysis()
        if loaded.baseline is None or not has_rolls(analysis):
            return analysis, {}
        from rfcli.gate.wraps import masked_wraps

        return analysis, masked_wraps(loaded.baseline)
