"""`rfcli design`: stacks that reach a target."""

from typing import Annotated

import typer

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import remark, show
from rfcli.errors import RfcliError
from rfcli.project.files import check_writable, write_file
from rfcli.units import Length, parse_budget

_MOST_CHOICES = 8


def command(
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
    max_lookahead: Annotated[
        Length | None, options.length_option("Allow reading this far ahead, such as 20ms.", parse=parse_budget)
    ] = None,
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
    form: options.Format = options.TextOrJson.text,
) -> int:
    """Propose the cheapest stacks that reach a target.

    They have no holes, and are causal on a time axis. Exits 1 if nothing fits.

    \b
    rfcli design --target 300ms --rate 1000 -o net.yaml
    rfcli design --object 150 --max-jump 8
    """
    from rfcli.tools.design.brief import Brief
    from rfcli.tools.design.proposals import designs_record, print_designs, proposals, spec_of

    if output:
        check_writable(output, overwrite=force, endings=(".yaml", ".yml"))
    limits = Brief(
        target=0,
        kernels=_choices(kernels, "--kernels", least=2) if kernels else (),
        exact=exact,
        max_layers=max_layers,
        max_jump=max_jump,
        strides=_choices(strides, "--strides", least=1),
        channels=channels,
        plain=plain,
        residual=residual,
        rate=rate,
    )
    brief = limits.aimed_at(target, object_size, max_lookahead, axes)
    stacks = proposals(brief)
    if 0 < len(stacks) < pick:
        raise RfcliError(f"--pick {pick}: the candidates go from 1 to {len(stacks)}")
    show(form, designs_record(brief, stacks), print_designs)
    if output and stacks:
        write_file(output, spec_of(brief, stacks[pick - 1]).encode())
        remark(f"Wrote pick {pick} to {output}.")
    return 0 if stacks else CHECK_FAILED


def _choices(text: str, option: str, least: int) -> tuple[int, ...]:
    sizes = sorted(set(options.whole_numbers(text, option, least)))
    if len(sizes) > _MOST_CHOICES or sizes[-1] > 4096:
        raise typer.BadParameter(f"takes up to {_MOST_CHOICES} sizes, each up to 4096", param_hint=option)
    return tuple(sizes)
