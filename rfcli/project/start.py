"""--from: the options that it excludes, and the rate and the spacing of its layer's positions."""

from dataclasses import replace
from fractions import Fraction

from rfcli.analysis import analyse
from rfcli.analysis.start import network_after, start_at, start_layer
from rfcli.errors import RfcliError
from rfcli.expectations import Expectations
from rfcli.network import TIME, Network, Start
from rfcli.units import FrameRate, number


def require_compatible(expected: Expectations, *, has_stream: bool) -> None:
    """Raises for an option that is about the model's own inputs, which --from does not judge."""
    options = {
        "--against": has_stream,
        "--segments": expected.segments,
        "--padded": expected.padded,
        "--horizon": expected.horizon,
        "a lookahead for one input": expected.named,
    }
    for option in (option for option, value in options.items() if value):
        raise RfcliError(f"--from cannot be combined with {option}, which is about the model's own inputs")


def not_applied(name: str) -> str:
    return f"`from` does not apply here: this is the whole model, and lengths count its input, not {name}."


def spec_after(network: Network, name: str, layer: str | None) -> Network:
    whole, index = analyse(network), start_layer(network, name)
    return network_after(whole, index, start_at(whole, index, name, layer))


def in_its_positions(network: Network, start: Start, rate: Fraction | None, spacing: dict[str, Fraction]) -> Network:
    """Returns the network with the rate and the spacing of the start, given those of the model's input."""

    def jump(axis: str, option: str) -> Fraction:
        if known := start.jump_on(axis):
            return known
        problem = f"the jump of {start.name} along {axis} is not known, so {option} does not carry over to it"
        raise RfcliError(f"{network.name}: {problem}. Leave {option} out, and give lengths in that layer's positions")

    by_axis = tuple(spacing[axis] * jump(axis, "--spacing") if axis in spacing else None for axis in network.axes)
    return replace(
        network,
        rate=_slowed(rate, jump(TIME, "--rate")) if rate and TIME in network.axes else None,
        spacing=by_axis if any(by_axis) else None,
        notes=(*network.notes, *_notes(network, start)),
    )


def _slowed(rate: Fraction, jump: Fraction) -> Fraction:
    """Returns the rate of steps that are this far apart. They are frames if each spans several whole samples."""
    hop = jump * (rate.hop if isinstance(rate, FrameRate) else 1)
    if hop == 1 or hop.denominator > 1:
        return rate / jump
    frames = FrameRate(rate / jump)
    frames.hop = int(hop)
    return frames


def _notes(network: Network, start: Start) -> list[str]:
    jumps = [number(start.jump_on(axis)) for axis in network.axes]
    in_words = "×".join("unknown" if jump is None else f"{jump:g}" for jump in jumps)
    notes = [f"Lengths count the positions of {start.name}, whose jump in the model's input is {in_words}."]
    if start.obstacle:
        notes.append(
            f"The figures are cut from those of the whole model, and not cross-checked, since {start.obstacle}."
        )
    return notes
