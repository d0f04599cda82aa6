"""`rfcli plot`: pictures as files."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import remark
from rfcli.errors import RfcliError
from rfcli.project.files import check_drawable, read_image
from rfcli.project.jobs import Job
from rfcli.units import Length, parse_extent


class Kind(StrEnum):
    growth = "growth"
    taps = "taps"
    field = "field"


@options.for_targets()
def command(
    flags: Job,
    targets: options.Targets,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf file to write.")],
    kind: Annotated[
        Kind | None, typer.Option(case_sensitive=False, help="Default: growth; field with --image or --at.")
    ] = None,
    target: Annotated[Length | None, options.length_option("For growth: mark this target.", parse=parse_extent)] = None,
    object_size: Annotated[
        Length | None, options.length_option("For growth: mark this object.", "--object", parse=parse_extent)
    ] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="For field: draw over this image.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="POSITION", help="For field: the output to draw, such as 3,5.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Draw a field, its growth or its connections to a file.

    \b
    rfcli plot vgg16 resnet50 -o growth.png
    rfcli plot detector.yaml --kind taps -o taps.pdf
    rfcli plot resnet50 --image cat.jpg --at 3,3 -o field.png
    """
    kind = kind or (Kind.field if image or at else Kind.growth)
    if kind is not Kind.growth and (len(targets) > 1 or target or object_size):
        raise RfcliError("several targets, --target and --object are for --kind growth")
    if kind is not Kind.field and (image or at):
        raise RfcliError("--image and --at are for --kind field")
    check_drawable(output, force=force, inputs=[image] if image else [])
    jobs = options.jobs_for(targets, flags)
    analyses = [job.analysis() for job in jobs]
    first = analyses[0]
    for network in (analysis.network for analysis in analyses):
        for note in network.notes:
            remark(f"note: {network.name}: {note}")
    from rfcli.tools.plot import fan, field, growth, style

    if kind is Kind.growth:
        marks = growth.marks_of(analyses, target=target, object=object_size)
        style.save(partial(growth.growth_figure, analyses, marks), output)
    elif kind is Kind.taps:
        style.save(partial(fan.fan_figure, first), output)
    else:
        position = options.per_axis(at, "--at", first.network, durations=False)
        style.save(partial(field.structure_figure, first, position, read_image(image) if image else None), output)
    remark(f"Wrote {output}.")
