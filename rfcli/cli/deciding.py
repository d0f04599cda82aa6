"""The commands that help to decide: design, compare, tile and locate."""

from math import ceil, floor
from typing import Annotated

import typer

from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.cli import options
from rfcli.cli.options import TextOrJson
from rfcli.cli.running import remark, running
from rfcli.errors import RfcliError
from rfcli.expectations import Expectations
from rfcli.files import check_writable, write_file
from rfcli.jobs import records_of
from rfcli.units import Length

_MOST_CHOICES = 8


def design(
    target: options.Target = None,
    object_size: Annotated[
        Length | None, options.length_option("Design so that this is fully seen.", "--object")
    ] = None,
    rate: options.Rate = None,
    exact: Annotated[bool, typer.Option("--exact", help="Hit the target exactly.")] = False,
    axes: Annotated[
        int | None, typer.Option(min=1, max=2, metavar="N", help="1 for time, 2 for images. --object means 2.")
    ] = None,
    kernels: Annotated[str | None, typer.Option(metavar="SIZES", help="Default: 2,3,5,7; for images 3,5,7.")] = None,
    max_layers: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="The most convolutions.")] = 64,
    max_jump: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Allow strides, up to this jump.")] = 1,
    strides: Annotated[str, typer.Option(metavar="SIZES", help="The strides to choose from.")] = "2",
    max_lookahead: options.MaxLookahead = None,
    channels: Annotated[
        int, typer.Option(min=1, max=1 << 20, metavar="N", help="Of every layer, and of the input.")
    ] = 32,
    plain: Annotated[int, typer.Option(min=0, metavar="N", help="Undilated layers before the first dilated one.")] = 0,
    residual: Annotated[
        int, typer.Option(min=0, max=2, metavar="N", help="Residual blocks of 1 or 2 convolutions.")
    ] = 0,
    pick: Annotated[int, typer.Option(min=1, metavar="N", help="The candidate that -o writes.")] = 1,
    output: options.Output = None,
    force: options.Force = False,
    form: options.Format = TextOrJson.text,
) -> None:
    """Propose the cheapest stacks that reach a target.

    They have no holes, and are causal on a time axis. Exits 1 if nothing fits.

    \b
    rfcli design --target 300ms --rate 1000 -o net.yaml
    rfcli design --object 150 --max-jump 8
    """
    from rfcli.design.brief import Brief
    from rfcli.design.proposals import proposals, spec_of
    from rfcli.report.designs import designs_record, print_designs

    goal = target or object_size
    if goal is None or (object_size and (target or exact)):
        raise RfcliError("give either --target, with --exact if you like, or --object")
    if rate is None and any(length and length.in_seconds for length in (goal, max_lookahead)):
        raise RfcliError("a duration needs a sample rate; give --rate")
    axes = axes or (2 if object_size and not rate else 1)
    if axes > 1 and (rate or max_lookahead):
        raise RfcliError("--rate and --max-lookahead need a time axis, so --axes 1")
    if output:
        check_writable(output, overwrite=force, endings=(".yaml", ".yml"))
    brief = Brief(
        ceil(ceil(goal.positions(rate)) / (EFFECTIVE_SHARE if object_size else 1)),
        _choices(kernels or ("2,3,5,7" if axes == 1 else "3,5,7"), "--kernels", least=2),
        axes,
        exact,
        max_layers,
        max_jump,
        _choices(strides, "--strides", least=1),
        floor(max_lookahead.positions(rate)) if max_lookahead else 0,
        channels,
        plain,
        residual,
        rate,
    )
    stacks = proposals(brief)
    if 0 < len(stacks) < pick:
        raise RfcliError(f"--pick {pick}: the candidates go from 1 to {len(stacks)}")
    with running() as run:
        run.show(form, designs_record(brief, stacks), dict, print_designs)
        run.require(bool(stacks))
        if output and stacks:
            write_file(output, spec_of(brief, stacks[pick - 1]).encode())
            remark(f"Wrote pick {pick} to {output}.")


def _choices(text: str, option: str, least: int) -> tuple[int, ...]:
    sizes = sorted(set(options.whole_numbers(text, option, least)))
    if len(sizes) > _MOST_CHOICES or sizes[-1] > 4096:
        raise typer.BadParameter(f"takes up to {_MOST_CHOICES} sizes, each up to 4096", param_hint=option)
    return tuple(sizes)


def compare(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET", help="Targets, or saved JSON reports.")],
    fail_on_change: Annotated[bool, typer.Option("--fail-on-change", help="Exit 1 if they differ.")] = False,
    layer: options.Layer = None,
    form: options.Format = TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Set networks side by side, and show where they part.

    \b
    rfcli compare resnet18 resnet50
    rfcli compare baseline.json model.py:Net --fail-on-change
    """
    from rfcli.report.comparison import comparison, print_comparison

    jobs = options.jobs_for(targets, options.flagged(shape, layout, dtype, arg, None, Expectations(layer)))
    reports = [report for job in jobs for report in records_of(job)]
    if len(reports) < 2:
        raise RfcliError("compare needs two targets or more")
    result = comparison(reports)
    with running() as run:
        run.show(form, result, dict, print_comparison)
        unknown = [side["name"] for side in result["targets"] if "unknown" in side["reach"]]
        if fail_on_change and unknown:
            remark(f"The field of {unknown[0]} is unknown, so a change in it could go unseen.")
        run.require(not (fail_on_change and (result["changed"] or unknown)))


def tile(
    target: options.OneTarget,
    size: Annotated[
        str | None, typer.Option("--tile", metavar="SIZE", help="The largest tile, such as 512 or 2s.")
    ] = None,
    layer: options.Layer = None,
    rate: options.Rate = None,
    form: options.Format = TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Say how to run a network in pieces, or live.

    \b
    rfcli tile unet.yaml --tile 512
    rfcli tile model.py:Vocoder --shape 1,80,64
    """
    from rfcli.report.tiles import Tiles, print_tiles, tiles_record

    analysis = options.job_for(target, options.flagged(shape, layout, dtype, arg, rate, Expectations(layer))).analysis()
    with running() as run:
        run.show(form, Tiles(analysis, options.per_axis(size, "--tile", analysis.network)), tiles_record, print_tiles)


def locate(
    target: options.OneTarget,
    output: Annotated[
        str | None, typer.Option(metavar="POSITION", help="Find what this output reads, such as 3,5.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--input", metavar="POSITION", help="Find what this input can change.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="SIZES", help="The input's size, for a spec.")] = None,
    layer: options.Layer = None,
    rate: options.Rate = None,
    form: options.Format = TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Map an output to its inputs, or an input to its outputs.

    Positions count from 0, one per axis.

    \b
    rfcli locate resnet50 --layer layer2 --output 3,5
    rfcli locate detector.yaml --input 1.2s
    """
    from rfcli.report.location import Location, location_record, print_location

    if (output is None) == (source is None):
        raise RfcliError("give either --output or --input")
    analysis = options.job_for(target, options.flagged(shape, layout, dtype, arg, rate, Expectations(layer))).analysis()
    network = analysis.network
    if size and network.syntax == "python":
        raise RfcliError("--size is for specs; a model takes --shape")
    position = options.per_axis(output or source, "--output" if output else "--input", network, durations=not output)
    location = Location(analysis, position or (), bool(output), options.per_axis(size, "--size", network))
    with running() as run:
        run.show(form, location, location_record, print_location)
