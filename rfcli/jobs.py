"""From a target, and all that is said of it, to a report. The command line and the Python API both call this."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil, floor
from pathlib import Path
from typing import Any

from rfcli.analysis import Analysis, analyse
from rfcli.errors import Place, RfcliError, listing
from rfcli.expectations import Expectations
from rfcli.files import read_file
from rfcli.network import Network
from rfcli.report import Report
from rfcli.report.effective import structural_estimates
from rfcli.rules import Gate, findings_of
from rfcli.targets import Loaded, opened
from rfcli.tracing_options import TraceOptions
from rfcli.units import Length


@dataclass(frozen=True)
class Job:
    model: Any
    tracing: TraceOptions = field(default_factory=TraceOptions)
    rate: Fraction | None = None
    expected: Expectations = field(default_factory=Expectations)
    name: str | None = None
    listed_at: Place | None = None
    """Its entry in a config file."""

    def over(self, listed: "Job") -> "Job":
        """What this leaves unsaid comes from the config file."""
        tracing, expected = self.tracing.over(listed.tracing), self.expected.over(listed.expected)
        return replace(listed, tracing=tracing, rate=self.rate or listed.rate, expected=expected)

    @contextmanager
    def opened(self) -> Iterator[Loaded]:
        with opened(self.model, self.tracing, self.expected.layer) as loaded:
            yield replace(loaded, network=self.adopted(loaded.network), expected=self.expected.over(loaded.expected))

    def load(self) -> Loaded:
        with self.opened() as loaded:
            return loaded

    def report(self, *, enforced: bool, object_size: Length | None = None) -> Report:
        with self.opened() as loaded:
            return report_on(loaded, enforced=enforced, object_size=object_size)

    def adopted(self, network: Network) -> Network:
        if self.rate:
            _require_time_axis(network, "--rate")
        return replace(network, name=self.name or network.name, rate=self.rate or network.rate)

    def analysis(self) -> Analysis:
        loaded = self.load()
        return analyse(loaded.network, loaded.expected.layer)


def report_on(loaded: Loaded, *, enforced: bool, object_size: Length | None = None) -> Report:
    """Unless `enforced`, nothing fails."""
    network, expected = loaded.network, loaded.expected
    gate = _gate(network, expected, enforced)
    chunk = positions(network, expected.chunk, "--chunk") or Fraction(1)
    if chunk.denominator > 1:
        raise RfcliError(f"{network.name}: --chunk must be a whole number of samples, but is {float(chunk):g}")
    analysis = analyse(network, expected.layer, int(chunk))
    report = Report(analysis, gate, findings_of(analysis, gate), at_least(network, object_size, "--object"))
    if loaded.timed is None:
        return report
    from rfcli.examine import require_something_to_check, with_evidence

    if enforced:
        require_something_to_check(loaded.timed, analysis, gate)
    may_pass = bool(report.within_budget) or report.judged.excuse_a_leak
    rests_on_width = enforced and report.passed and bool(gate.max_rf or not (gate.causal or gate.asks_nothing))
    analysis = with_evidence(loaded.timed, analysis, may_pass=may_pass, windows=rests_on_width)
    return (
        report
        if analysis is report.analysis
        else replace(report, analysis=analysis, judged=findings_of(analysis, gate))
    )


def records_of(job: Job) -> list[dict[str, Any]]:
    """For comparing: the reports that a file holds, or else a fresh one with its effective field."""
    from rfcli.report.saved import saved_reports

    if os.path.isfile(job.model) and (saved := saved_reports(read_file(Path(job.model)), job.model)):
        return [report | {"name": f"{report['name']} ({job.model})"} for report in saved]
    report = job.report(enforced=False)
    return [report.to_dict() | {"effective": structural_estimates(report.analysis, report.analysis.reported[0].layer)}]


def _gate(network: Network, expected: Expectations, enforced: bool) -> Gate:
    asked = {"--causal": expected.causal, "--max-lookahead": expected.max_lookahead, "--chunk": expected.chunk}
    for option in (option for option, value in asked.items() if value):
        _require_time_axis(network, option)
    max_rf = positions(network, expected.max_rf, "--max-rf")
    return Gate(
        causal=network.time_axis is not None and expected.causal is not False,
        max_lookahead=floor(positions(network, expected.max_lookahead, "--max-lookahead") or 0),
        target=at_least(network, expected.target, "--target"),
        max_rf=None if max_rf is None else max(1, floor(max_rf)),
        no_holes=bool(expected.no_holes),
        ignore=expected.ignore,
        enforced=enforced,
    )


def at_least(network: Network, length: Length | None, option: str) -> int | None:
    """The fewest positions that cover the length."""
    exact = positions(network, length, option)
    return None if exact is None else ceil(exact)


def positions(network: Network, length: Length | None, option: str) -> Fraction | None:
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
