"""The commands that run the real model."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.running import progress, remark, running
from rfcli.errors import RfcliError
from rfcli.expectations import Expectations
from rfcli.files import PICTURE_SUFFIXES, check_writable, write_file
from rfcli.jobs import at_least
from rfcli.targets import is_spec


def _require_model(target: str, command: str) -> None:
    if is_spec(target):
        raise RfcliError(f"{command} runs a PyTorch model; `rfcli export {target} -o model.py` makes one of a spec")


def verify(
    target: options.OneTarget,
    layer: options.Layer = None,
    form: options.Format = options.TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Run the model, and exit 1 if it contradicts the analysis.

    It also measures what the analysis calls unknown.

    \b
    rfcli verify model.py:Net --shape 1,4,256
    """
    _require_model(target, "verify")
    from rfcli.probe.verify import verify
    from rfcli.report.verification import print_verification, verification_record

    job = options.job_for(target, options.flagged(shape, layout, dtype, arg, None, Expectations(layer)))
    result = verify(job, progress)
    with running() as run:
        run.show(form, result, verification_record, print_verification)
        run.require(result.agrees is not False)


def erf(
    target: options.OneTarget,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A torchvision weights name, `pretrained`, or a file.")
    ] = None,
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
    layer: options.Layer = None,
    object_size: options.ObjectSize = None,
    rate: options.Rate = None,
    form: options.Format = options.TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Measure the effective field on the real model.

    \b
    rfcli erf timm:resnet50.a1_in1k --weights pretrained -o erf.png
    rfcli erf model.py:Net --weights best.pt --inputs clips/ -o map.npy
    """
    _require_model(target, "erf")
    for path in outputs or ():
        check_writable(path, overwrite=True, endings=(*PICTURE_SUFFIXES, ".npy"), inputs=inputs or ())
    import numpy as np

    from rfcli.probe.erf import Setup, measure
    from rfcli.report.measurement import print_measurement

    job = options.job_for(target, options.flagged(shape, layout, dtype, arg, rate, Expectations(layer)))
    found = measure(job, Setup(weights, inputs or (), samples, device), progress)
    found = replace(found, object_size=at_least(found.analysis.network, object_size, "--object"))
    for path in outputs or ():
        if path.suffix.lower() == ".npy":
            np.save(buffer := io.BytesIO(), found.gradient)
            write_file(path, buffer.getvalue())
        else:
            from rfcli.pictures import field, style, view

            seen = view.FieldView(found.analysis, found.layer, found.output, found.influence)
            style.save(partial(field.field_figure, seen, measured=True), path)
        remark(f"Wrote {path}.")
    with running() as run:
        run.show(form, found, lambda one: one.record, print_measurement)
