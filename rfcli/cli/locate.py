"""`rfcli locate`: between outputs and inputs."""

from functools import partial
from typing import Annotated

import typer

from rfcli.cli import options
from rfcli.cli.reports import show
from rfcli.errors import RfcliError
from rfcli.project.jobs import Job


@options.for_targets()
def command(
    flags: Job,
    target: options.OneTarget,
    from_layer: options.From = None,
    output: Annotated[
        str | None, typer.Option(metavar="POSITION", help="Find what this output reads, such as 3,5.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--input", metavar="POSITION", help="Find what this input can change.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="SIZES", help="The input's size, for a spec.")] = None,
    form: options.Format = options.TextOrJson.text,
) -> None:
    """Map an output to its inputs, or an input to its outputs.

    Positions count from 0, one per axis.

    \b
    rfcli locate resnet50 --layer layer2 --output 3,5
    rfcli locate detector.yaml --input 1.2s
    """
    from rfcli.tools.locate import Location, location_record, print_location

    if (output is None) == (source is None):
        raise RfcliError("give either --output or --input")
    analysis = options.job_for(target, options.with_from(flags, from_layer)).analysis_from_its_start()
    network = analysis.network
    if size and network.syntax == "python":
        raise RfcliError("--size is for specs; a model takes --shape")
    position = options.per_axis(output or source, "--output" if output else "--input", network, durations=not output)
    sizes = options.per_axis(size, "--size", network)
    if 0 in (sizes or ()):
        raise RfcliError(f"--size takes sizes from 1 up, got {size!r}")
    location = Location(analysis, position or (), bool(output), sizes)
    show(form, location_record(location), partial(print_location, location))
