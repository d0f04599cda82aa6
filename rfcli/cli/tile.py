"""`rfcli tile`: how to run a network in pieces."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import show
from rfcli.project.jobs import Job

if TYPE_CHECKING:
    from rfcli.analysis import Analysis
    from rfcli.report.json_form import Json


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
    from rfcli.tools.tile import print_tiles

    job = options.job_for(target, replace(flags, expected=replace(flags.expected, is_tiled=True))).without_questions()
    analysis, record = job.cached(("tile", size), partial(_planned, job, size))
    show(form, record, partial(print_tiles, analysis))


def _planned(job: Job, size: str | None) -> "tuple[Analysis, Json]":
    from rfcli.tools.tile import exact_tilings, needs_masks, tiles_record

    with job.opened() as loaded:
        analysis = loaded.analysis()
        analysis.network.require_same_axes("rfcli tile")
        tile = options.per_axis(size, "--tile", analysis.network)
        if loaded.baseline is None:
            return analysis, tiles_record(analysis, tile)
        from rfcli.gate.wraps import masked_wraps
        from rfcli.tools.tile.check import tile_checks

        wraps = masked_wraps(loaded.baseline) if needs_masks(analysis) else {}
        checks = tile_checks(job, loaded.baseline, exact_tilings(analysis, wraps), tile)
        # The copy has no cached properties, which need not be stored.
        return replace(analysis), tiles_record(analysis, tile, wraps, checks)
