"""`rfcli tile`: how to run a network in pieces."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import show
from rfcli.project.jobs import Job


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

    analysis = options.job_for(target, replace(flags, expected=replace(flags.expected, is_tiled=True))).analysis()
    analysis.network.require_same_axes("rfcli tile")
    record = tiles_record(analysis, options.per_axis(size, "--tile", analysis.network))
    show(form, record, partial(print_tiles, analysis))
