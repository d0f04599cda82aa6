"""The second witness: holds the running model, in one scenario, to what the traces claim."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from rfcli.analysis import Analysis, Counterexample, CrossCheck
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.gate.scenarios import is_cheap
from rfcli.gate.trace_witness import LOUD, Traced, TraceWitness, clock_at
from rfcli.model.runner import Outlet, Returned
from rfcli.model.subject import Subject
from rfcli.network import Reach
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import Noise
from rfcli.probe.searches import Claim, Search, Signal, Trial, cross_check, has_room
from rfcli.probe.training import without_statistics
from rfcli.scenario import GIVEN, Scenario

SCALES = (1, LOUD, 1 / LOUD)
THOROUGH_CUTS = 5
_FEW_STEPS = 8
"""Only on so few steps do experts go without any, and may be skipped for it."""
_MOST_CUTS = 3


class ProbeWitness:
    def __init__(
        self, baseline: Baseline, analysis: Analysis, *, judges_time: bool = True, brief_length: int | None = None
    ) -> None:
        """Without `judges_time`, the model may read ahead and across its rows.

        The call at `brief_length`, or else the given one, gets the most runs.
        """
        self._brief_length = brief_length or baseline.trace.subject.length
        self._baseline, self._analysis, self._judges_time = baseline, analysis, judges_time
        self._by_form: dict[object, list[Signal]] = {}

    def signals(self, subject: Subject, path: Path) -> list[Signal]:
        """Gives the reported tensors that this scenario has, with the dimensions of their steps and their rows."""
        form = subject.scenario.training, subject.rows, tuple((name, len(shape)) for name, shape in path.shapes.items())
        if form not in self._by_form:
            self._by_form[form] = self._located(subject, path)
        return [
            replace(signal, clock=signal.clock and clock_at(subject, self._baseline, signal.clock))
            for signal in self._by_form[form]
        ]

    def _located(self, subject: Subject, path: Path) -> list[Signal]:
        baseline, given = self._baseline, self._baseline.trace.subject
        assert baseline.growth is not None
        signals = [baseline.signals[end.layer] for end in self._analysis.reported if end.layer in baseline.signals]
        signals = [
            signal for signal in signals if not isinstance(signal.outlet, Returned) or signal.outlet.name in path.shapes
        ]
        if subject.scenario == GIVEN and (subject.rows or 1) == 1:
            return signals
        outlets, hop = [signal.outlet for signal in signals], baseline.growth.hop
        here = baseline.runs.growth(subject, outlets, subject.length, hop)
        there = baseline.runs.growth(given, outlets, baseline.growth.base, hop)

        def located(signal: Signal) -> Signal:
            shape, usual = here.shape(signal.outlet, here.base), there.shape(signal.outlet, there.base)
            dim, rows = signal.dim, subject.rows or 1
            if shape is None or usual is None or len(shape) != len(usual):  # As `squeeze()` does with one row.
                dim = next(iter(here.growing_dims(signal.outlet) or ()), None)
            row_dim = here.row_dim(signal.outlet, rows) if rows > 1 else None
            is_folded = (
                subject.rows != given.rows
                and dim is not None
                and dim == there.row_dim(signal.outlet, max(rows, given.rows or 1))
            )
            return replace(signal, dim=None if is_folded else dim, row_dim=row_dim)

        return list(map(located, signals)) if signals and here.shapes(here.base) else []

    def row_dims(self, subject: Subject, path: Path, signals: Sequence[Signal]) -> dict[Outlet, int]:
        """Gives the tensors whose rows must stay apart. A head is among them, unless only a layer is to be judged."""
        found = {signal.outlet: signal.row_dim for signal in signals}
        if self._baseline.layer is None:
            outlets = [Returned(name) for name in path.shapes]
            growth = self._baseline.runs.growth(subject, outlets, subject.length, 1)
            found = {outlet: growth.row_dim(outlet, subject.rows or 1) for outlet in outlets}
        return {outlet: dim for outlet, dim in found.items() if dim is not None}

    def test(
        self, subject: Subject, path: Path, signals: Sequence[Signal], traces: TraceWitness, traced: Traced
    ) -> CrossCheck:
        """Tests all that is claimed of this scenario: along time, across segments and across rows."""
        claimed = list(traced.analyses)
        if traced.unknown or not claimed:  # Then it must do no worse than in eval mode elsewhere.
            claimed += (variant.analysis for variant in traces.variants if not variant.training)
        watched = [replace(signal, ahead=self._lookahead(signal, claimed)) for signal in signals]
        if traced.unknown and self._judges_time and self._baseline.layer is None:
            others = list(self._other_outputs(subject, path, max((signal.ahead or 0 for signal in watched), default=0)))
            if unclear := next((signal for signal in others if not signal.has_steps), None):
                return CrossCheck(0, obstacle=f"the steps of {unclear.name} cannot be found")
            watched += others
        timed = [signal for signal in watched if signal.has_steps]
        claims: list[Claim] = []
        if any(signal.ahead is not None for signal in timed):
            claims.append(Search.along_time)
        if timed and subject.segments and not traced.crosses(subject.segments):
            claims.append(Search.across_segments)
        if self._judges_time and not traces.row_mixing and any(signal.row_dim is not None for signal in watched):
            claims.append(Search.across_rows)
        checked = self.check(subject, watched, claims, traced) if claims else CrossCheck(0)
        is_partial = not timed or (self._judges_time and subject.scenario == GIVEN)
        if checked.counterexample or checked.obstacle or not is_partial:
            return checked
        return replace(checked, obstacle=next(self._unwatched(timed), None))

    def _lookahead(self, signal: Signal, claimed: Sequence[Analysis]) -> int | None:
        """Gives the largest lookahead of this signal in the first trace and in these."""
        reported = [end.layer for end in self._analysis.reported]
        aheads = [self._analysis.worst_lookahead(signal.layer) if self._judges_time else None]
        for other in claimed:
            is_alike = len(other.reported) == len(reported)
            ends = [other.reported[reported.index(signal.layer)]] if is_alike else other.reported
            aheads += (other.worst_lookahead(end.layer) for end in ends if other.is_causal(end.layer) is not None)
        return None if None in aheads else max(ahead or 0 for ahead in aheads)

    def _unwatched(self, timed: Sequence[Signal]) -> Iterator[str]:
        """Says why the cross-check leaves a reported layer out."""
        for end in self._analysis.reported:
            name = self._analysis.network.layers[end.layer].name
            if self._analysis.worst_lookahead(end.layer) is None:
                yield f"{name} may read any distance ahead"
            elif not any(signal.layer == end.layer for signal in timed):
                yield f"{name} cannot be watched without tracing"

    def _other_outputs(self, subject: Subject, path: Path, ahead: int) -> Iterator[Signal]:
        """Gives the outputs along time that only this scenario has, as training may."""
        usual, rows = self._baseline.runs.path(self._baseline.trace.subject), subject.rows or 1
        outlets = [Returned(name) for name in path.shapes if isinstance(usual, Path) and name not in usual.shapes]
        if not outlets:
            return
        growth = self._baseline.runs.growth(subject, outlets, subject.length, hop_of(self._analysis))
        for outlet in outlets:
            signal = Signal(self._analysis.reported[0].layer, outlet, ahead=ahead, name=outlet.name)
            dims = growth.growing_dims(outlet)
            if dims is None and any(size > 1 for size in path.shapes[outlet.name]):
                yield signal
            elif dims and not (rows > 1 and dims[0] == growth.row_dim(outlet, rows)):  # One row shows those.
                yield replace(signal, dim=dims[0], clock=growth.clock(outlet, dims[0], 1, None))

    def check(self, subject: Subject, signals: Sequence[Signal], claims: Sequence[Claim], traced: Traced) -> CrossCheck:
        def all_claims(search: Search) -> Counterexample | None:
            return next(filter(None, (claim(search) for claim in claims)), None)

        around = partial(without_statistics, traced.written_out_norms) if subject.scenario.training else nullcontext
        return cross_check(subject.runnable, signals, all_claims, self._trials(subject), around)

    def _trials(self, subject: Subject) -> list[Trial]:
        """Plans the runs: every scale for one plain call, and for each other scenario a few cuts of plain noise."""
        scales: Sequence[float]
        cheap, scenario, brief = is_cheap(self._baseline), subject.scenario, self._brief_length
        if replace(scenario, length=None) == GIVEN and subject.length == brief:
            scales, cuts = SCALES, THOROUGH_CUTS if cheap else 2
        else:
            scales = (1, LOUD, 1) if self._baseline.trace.routes and subject.length <= _FEW_STEPS else (1,)
            is_long = brief < self._baseline.trace.subject.length <= subject.length
            cuts = _MOST_CUTS if cheap else 1 if scenario.rows or is_long else 2
        return [Trial(Noise(scale, seed), cuts, chunk=self._analysis.chunk) for seed, scale in enumerate(scales)]

    def windows(self) -> CrossCheck:
        """Tests that no output reads outside its window."""
        analysis, sizes = self._analysis, self._baseline.trace.subject.inputs[0].axes.values()
        signals = [
            replace(
                signal,
                window=tuple(field.rf if field.reach == Reach.LOCAL else None for field in analysis.fields[layer]),
            )
            for layer, signal in self._baseline.signals.items()
        ]
        if not any(has_room(window, size) for signal in signals for window, size in zip(signal.window, sizes)):
            return CrossCheck(0, obstacle="the input has no room around the field")
        return cross_check(self._baseline.trace.subject.runnable, signals, Search.beyond_windows)


def any_leak(baseline: Baseline, analysis: Analysis, scenario: Scenario = GIVEN) -> Counterexample | None:
    """Looks for any output that reads ahead or reads another row, whatever the traces say."""
    subject, witness = baseline.trace.subject.under(scenario), ProbeWitness(baseline, analysis)
    path = baseline.runs.path(subject)
    signals = witness.signals(subject, path) if isinstance(path, Path) else []
    claims: list[Claim] = [Search.along_time, *[Search.across_rows] * ((subject.rows or 1) > 1)]
    return witness.check(subject, signals, claims, Traced()).counterexample if signals else None
