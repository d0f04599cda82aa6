"""`rfcli erf`: the effective field, as measured."""

from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import progress, remark, show
from rfcli.project.files import check_drawable
from rfcli.project.jobs import Job


@options.for_targets()
def command(
    flags: Job,
    target: options.OneTarget,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A torchvision weights name, `pretrained`, or a file.")
    ] = None,
    weight_set: Annotated[str | None, typer.Option(metavar="NAME", help="Which of a file's sets, such as ema.")] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Images, .npy or .wav: a file or a folder. Default: noise."),
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, max=100_000, metavar="N", help="The most inputs to average over.")
    ] = 16,
    device: Annotated[str, typer.Option(metavar="NAME", help="Such as cuda.")] = "cpu",
    outputs: Annotated[
        list[Path] | None, typer.Option("-o", "--output", metavar="FILE", help="A picture, or .npy for the raw map.")
    ] = None,
    force: options.Force = False,
    object_size: options.ObjectSize = None,
    form: options.Format = options.TextOrJson.text,
) -> None:
    """Measure the effective field on the real model.

    \b
    rfcli erf timm:resnet50.a1_in1k --weights pretrained -o erf.png
    rfcli erf model.py:Net --weights best.pt --inputs clips/ -o map.npy
    """
    options.require_model(target, "erf")
    for path in outputs or ():
        check_drawable(path, force=force, other_endings=[".npy"], inputs=inputs or ())
    from rfcli.tools.erf.gradients import Setup, measure
    from rfcli.tools.erf.measurement import print_measurement

    job = options.job_for(target, flags)
    measurement = measure(job, Setup(weights, inputs or (), samples, device, object_size, weight_set), progress)
    for path in outputs or ():
        measurement.save(path)
        remark(f"Wrote {path}.")
    show(form, measurement.record, lambda screen, _: print_measurement(screen, measurement))
