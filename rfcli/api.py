"""From a target to a report. The command line adds only options and an exit status."""

from dataclasses import replace
from fractions import Fraction

from rfcli.analysis import analyse
from rfcli.errors import RfcliError, listing
from rfcli.network import Network
from rfcli.report import Report
from rfcli.rules import Gate, findings_of
from rfcli.units import Length


def analyze(
    network: Network,
    *,
    layer: str | None = None,
    rate: Fraction | None = None,
    target: Length | None = None,
    object_size: Length | None = None,
) -> Report:
    network = _at_rate(network, rate)
    gate = Gate(network.time_axis is not None, _positions(network, target, "--target"), enforced=False)
    return _report(network, layer, gate, _positions(network, object_size, "--object"))


def check(
    network: Network,
    *,
    layer: str | None = None,
    rate: Fraction | None = None,
    target: Length | None = None,
    causal: bool | None = None,
    no_holes: bool = False,
) -> Report:
    """With `causal` left out, causality is checked wherever there is a time axis."""
    network = _at_rate(network, rate)
    if causal:
        _require_time_axis(network, "--causal")
    causal = network.time_axis is not None and causal is not False
    return _report(network, layer, Gate(causal, _positions(network, target, "--target"), no_holes))


def _report(network: Network, layer: str | None, gate: Gate, object_size: int | None = None) -> Report:
    analysis = analyse(network, layer)
    return Report(analysis, gate, tuple(findings_of(analysis, gate)), object_size)


def _at_rate(network: Network, rate: Fraction | None) -> Network:
    if rate is None:
        return network
    _require_time_axis(network, "--rate")
    return replace(network, rate=rate)


def _positions(network: Network, length: Length | None, option: str) -> int | None:
    if length and length.in_seconds:
        _require_time_axis(network, f"a duration for {option}")
        if network.rate is None:
            where = "--rate, or `rate:` in the spec" if network.syntax == "yaml" else "--rate"
            raise RfcliError(f"{network.name}: a duration for {option} needs a sample rate; give {where}")
    return length.positions(network.rate) if length else None


def _require_time_axis(network: Network, what: str) -> None:
    if network.time_axis is not None:
        return
    if network.syntax == "yaml":
        how = f"in the spec, such as `axes: [{', '.join([*network.axes[:-1], 'time'])}]`"
    else:
        how = "with a T in --layout, such as --layout NCHT"
    has = f"{network.name} has only {listing(network.axes)}"
    raise RfcliError(f"{what} needs a time axis, but {has}; name one {how}")
