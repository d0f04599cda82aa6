"""The second witness, the cross-check: tests the running model in one scenario against what the traces claim."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rfcli.analysis import Analysis, Counterexample, CrossCheck
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.gate.scenarios import is_cheap
from rfcli.gate.trace_witness import LOUD, Traced, TraceWitness, length_fn_at
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint, Returned
from rfcli.network import Reach
from rfcli.probe.paths import Path, threads_for
from rfcli.probe.perturbation import Noise
from rfcli.probe.searches import Claim, Search, Signal, Trial, cross_check, has_room
from rfcli.probe.training import around_for
from rfcli.scenario import GIVEN, Scenario

SCALES = (1, LOUD, 1 / LOUD)
"""The scales of the input noise. Loud noise breaks a soft mask, and quiet noise gets past a saturated gate."""
THOROUGH_CUTS = 5
"""The cuts of a thorough trial: past the middle, at both borders, before the middle, and one at random."""
_FEW_STEPS = 8
"""Only on an input this short may an expert get no tokens, and be skipped for that reason."""
_MOST_CUTS = 3


class ProbeWitness:
    def __init__(
        self,
        baseline: Baseline,
        analysis: Analysis,
        *,
        judges_time: bool = True,
        brief_length: int | None = None,
        loud: float = LOUD,
    ) -> None:
        """If `judges_time` is False, the model is allowed to read ahead and across the rows of a batch.

        The call at `brief_length`, or else the given one, gets the most runs. `loud` is the largest scale of the noise.
        """
        self._brief_length = brief_length or baseline.trace.loaded_model.length
        self._baseline, self._analysis, self._judges_time = baseline, analysis, judges_time
        self._loud = loud
        self._by_form: dict[object, list[Signal]] = {}

    def signals(self, loaded_model: LoadedModel, path: Path) -> list[Signal]:
        """Returns the reported tensors that exist in this scenario, with their time and batch dimensions."""
        form = (
            loaded_model.scenario.training,
            loaded_model.rows,
            tuple((name, len(shape)) for name, shape in path.shapes.items()),
        )
        if form not in self._by_form:
            self._by_form[form] = self._located(loaded_model, path)
        return [
            replace(signal, length_fn=signal.length_fn and length_fn_at(loaded_model, self._baseline, signal.length_fn))
            for signal in self._by_form[form]
        ]

    def _located(self, loaded_model: LoadedModel, path: Path) -> list[Signal]:
        baseline, given = self._baseline, self._baseline.trace.loaded_model
        assert baseline.growth is not None
        signals = [baseline.signals[end.layer] for end in self._analysis.reported if end.layer in baseline.signals]
        signals = [
            signal
            for signal in signals
            if not isinstance(signal.hook_point, Returned) or signal.hook_point.name in path.shapes
        ]
        if loaded_model.scenario == GIVEN and (loaded_model.rows or 1) == 1:
            return signals
        hook_points, hop = [signal.hook_point for signal in signals], baseline.growth.hop
        scenario_growth = baseline.runs.growth(loaded_model, hook_points, loaded_model.length, hop)
        given_growth = baseline.runs.growth(given, hook_points, baseline.growth.base, hop)

        def located(signal: Signal) -> Signal:
            shape, usual = (
                scenario_growth.shape(signal.hook_point, scenario_growth.base),
                given_growth.shape(signal.hook_point, given_growth.base),
            )
            dim, rows = signal.dim, loaded_model.rows or 1
            if shape is None or usual is None or len(shape) != len(usual):  # As `squeeze()` does with one row.
                dim = next(iter(scenario_growth.growing_dims(signal.hook_point) or ()), None)
            row_dim = scenario_growth.row_dim(signal.hook_point, rows) if rows > 1 else None
            is_folded = (
                loaded_model.rows != given.rows
                and dim is not None
                and dim == given_growth.row_dim(signal.hook_point, max(rows, given.rows or 1))
            )
            return replace(signal, dim=None if is_folded else dim, row_dim=row_dim)

        return list(map(located, signals)) if signals and scenario_growth.shapes(scenario_growth.base) else []

    def row_dims(self, loaded_model: LoadedModel, path: Path, signals: Sequence[Signal]) -> dict[HookPoint, int]:
        """Returns the batch dimension of each tensor whose rows must not mix. Heads count, unless a layer is judged."""
        dims = {signal.hook_point: signal.row_dim for signal in signals}
        if self._baseline.layer is None or not any(dim is not None for dim in dims.values()):
            hook_points = list(dims) if self._baseline.layer else [Returned(name) for name in path.shapes]
            growth = self._baseline.runs.growth(loaded_model, hook_points, loaded_model.length, 1)
            dims = {hook_point: growth.row_dim(hook_point, loaded_model.rows or 1) for hook_point in hook_points}
        return {hook_point: dim for hook_point, dim in dims.items() if dim is not None}

    def test(
        self, loaded_model: LoadedModel, path: Path, signals: Sequence[Signal], traces: TraceWitness, traced: Traced
    ) -> CrossCheck:
        """Tests all that is claimed of this scenario: along time, across segments and across rows."""
        claimed = list(traced.analyses)
        if traced.unknown or not claimed:  # Fall back on the claims of the other eval-mode traces.
            claimed += (variant.analysis for variant in traces.variants if not variant.training)
        watched = [replace(signal, ahead=self._lookahead(signal, claimed)) for signal in signals]
        if traced.unknown and self._judges_time and self._baseline.layer is None:
            others = list(
                self._other_outputs(loaded_model, path, max((signal.ahead or 0 for signal in watched), default=0))
            )
            if unclear := next((signal for signal in others if not signal.has_steps), None):
                return CrossCheck(0, obstacle=f"the steps of {unclear.name} cannot be found")
            watched += others
        timed = [signal for signal in watched if signal.has_steps]
        claims: list[Claim] = []
        if any(signal.ahead is not None for signal in timed):
            claims.append(Search.along_time)
        if timed and loaded_model.segments and not traced.crosses(loaded_model.segments):
            claims.append(Search.across_segments)
        if self._judges_time and not traces.row_mixing and any(signal.row_dim is not None for signal in watched):
            claims.append(Search.across_rows)
        with threads_for([path]):
            checked = self.check(loaded_model, path, watched, claims, traced) if claims else CrossCheck(0)
        is_partial = not timed or (self._judges_time and loaded_model.scenario == GIVEN)
        if checked.counterexample or checked.obstacle or not is_partial:
            return checked
        return replace(checked, obstacle=next(self._unwatched(timed), None))

    def _lookahead(self, signal: Signal, claimed: Sequence[Analysis]) -> int | None:
        """Returns the signal's largest lookahead in the first trace and in `claimed`; None if it is unbounded."""
        reported = [end.layer for end in self._analysis.reported]
        lookaheads = [self._analysis.worst_lookahead(signal.layer) if self._judges_time else None]
        for other in claimed:
            is_alike = len(other.reported) == len(reported)
            ends = [other.reported[reported.index(signal.layer)]] if is_alike else other.reported
            lookaheads += (other.worst_lookahead(end.layer) for end in ends if other.is_causal(end.layer) is not None)
        return None if None in lookaheads else max(ahead or 0 for ahead in lookaheads)

    def _unwatched(self, timed: Sequence[Signal]) -> Iterator[str]:
        """Yields a reason for each reported layer that the cross-check leaves out."""
        for end in self._analysis.reported:
            name = self._analysis.network.layers[end.layer].name
            if self._analysis.worst_lookahead(end.layer) is None:
                yield f"{name} may read any distance ahead"
            elif not any(signal.layer == end.layer for signal in timed):
                yield f"{name} cannot be watched without tracing"

    def _other_outputs(self, loaded_model: LoadedModel, path: Path, ahead: int) -> Iterator[Signal]:
        """Yields the outputs along time that only this scenario returns, such as extra outputs in training mode."""
        usual, rows = self._baseline.runs.path(self._baseline.trace.loaded_model), loaded_model.rows or 1
        hook_points = [Returned(name) for name in path.shapes if isinstance(usual, Path) and name not in usual.shapes]
        if not hook_points:
            return
        growth = self._baseline.runs.growth(loaded_model, hook_points, loaded_model.length, hop_of(self._analysis))
        for hook_point in hook_points:
            signal = Signal(self._analysis.reported[0].layer, hook_point, ahead=ahead, name=hook_point.name)
            dims = growth.growing_dims(hook_point)
            if dims is None and any(size > 1 for size in path.shapes[hook_point.name]):
                yield signal
            elif dims and not (rows > 1 and dims[0] == growth.row_dim(hook_point, rows)):  # One-row runs test those.
                yield replace(signal, dim=dims[0], length_fn=growth.length_fn(hook_point, dims[0], 1, None))

    def check(
        self, loaded_model: LoadedModel, path: Path, signals: Sequence[Signal], claims: Sequence[Claim], traced: Traced
    ) -> CrossCheck:
        """Runs the cross-check of `claims` on `signals`. In training mode, batch statistics and dropout are off."""

        def all_claims(search: Search) -> Counterexample | None:
            return next(filter(None, (claim(search) for claim in claims)), None)

        around = around_for(loaded_model, path, traced.written_out_norms)
        return cross_check(loaded_model.runnable, signals, all_claims, self._trials(loaded_model), around)

    def _trials(self, loaded_model: LoadedModel) -> list[Trial]:
        """Plans the trials: every noise scale for one plain scenario, and a few cuts at unit scale for the others."""
        scales: Sequence[float]
        cheap, scenario, brief = is_cheap(self._baseline), loaded_model.scenario, self._brief_length
        if replace(scenario, length=None) == GIVEN and loaded_model.length == brief:
            scales, cuts = SCALES, THOROUGH_CUTS if cheap else 2
        else:
            scales = (1, LOUD, 1) if self._baseline.trace.routes and loaded_model.length <= _FEW_STEPS else (1,)
            is_long = brief < self._baseline.trace.loaded_model.length <= loaded_model.length
            cuts = _MOST_CUTS if cheap else 1 if scenario.rows or is_long else 2
        return [
            Trial(Noise(min(scale, self._loud), seed), cuts, chunk=self._analysis.chunk)
            for seed, scale in enumerate(scales)
        ]

    def windows(self) -> CrossCheck:
        """Tests that no output reads outside its window."""
        analysis, sizes = self._analysis, self._baseline.trace.loaded_model.inputs[0].axes.values()
        signals = [
            replace(
                signal,
                window=tuple(field.rf if field.reach == Reach.LOCAL else None for field in analysis.fields[layer]),
            )
            for layer, signal in self._baseline.signals.items()
        ]
        if not any(has_room(window, size) for signal in signals for window, size in zip(signal.window, sizes)):
            return CrossCheck(0, obstacle="the input has no room around the field")
        return cross_check(self._baseline.trace.loaded_model.runnable, signals, Search.beyond_windows)


def any_leak(baseline: Baseline, analysis: Analysis, scenario: Scenario = GIVEN) -> Counterexample | None:
    """Looks for any output that reads ahead or reads another row, whatever the traces say."""
    loaded_model, witness = baseline.trace.loaded_model.under(scenario), ProbeWitness(baseline, analysis)
    path = baseline.runs.path(loaded_model)
    if not (isinstance(path, Path) and (signals := witness.signals(loaded_model, path))):
        return None
    claims: list[Claim] = [Search.along_time, *[Search.across_rows] * ((loaded_model.rows or 1) > 1)]
    return witness.check(loaded_model, path, signals, claims, Traced()).counterexample
