"""Takes a target with its options to a verdict. The command line and the Python API both call this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from math import ceil, floor
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rfcli.analysis import Analysis, Evidence
from rfcli.errors import Place, RfcliError, listing
from rfcli.expectations import Expectations
from rfcli.model.options import Against, TraceOptions, is_onnx
from rfcli.network import Network
from rfcli.project.cache import STOCK
from rfcli.project.lengths import (
    at_least,
    how_to_name_time,
    on_each_axis,
    positions,
    require_time_axis,
    spacing_by_axis,
)
from rfcli.project.questions import Options, questions_of, unjudged
from rfcli.project.start import in_its_positions, not_applied, require_compatible
from rfcli.project.targets import LoadedTarget, is_spec, opened
from rfcli.rules import Gate, Verdict
from rfcli.rules.bypass import bypass_text
from rfcli.rules.phrases import time_unit
from rfcli.rules.stream_mismatch import STREAM_MISMATCH
from rfcli.rules.verdict import is_ignored
from rfcli.units import AxisLengths, Extent, Spacing, written_rate

if TYPE_CHECKING:
    from rfcli.gate import Baseline

T = TypeVar("T")
_MOST_SEGMENTS = 64
_LONGEST_PACKING = 1 << 20
_LONGEST_INPUT = 1 << 24


@dataclass(frozen=True)
class Job:
    """A target, with the options for tracing it and the expectations to check."""

    model: Any
    tracing: TraceOptions = field(default_factory=TraceOptions)
    rate: Fraction | None = None
    expected: Expectations = field(default_factory=Expectations)
    name: str | None = None
    entry_at: Place | None = None
    """The place of the job's entry in a config file."""
    against: Against | None = None
    spacing: Spacing | None = None
    applies_from: bool = False
    """Whether --from counts. A tool that runs or rewrites a model takes all of it, whatever its entry says."""

    def over(self, listed: "Job") -> "Job":
        """Returns this job with its unset options filled in from the config file's entry."""
        tracing, expected = self.tracing.over(listed.tracing), self.expected.over(listed.expected)
        return replace(
            listed,
            tracing=tracing,
            rate=self.rate or listed.rate,
            spacing=self.spacing or listed.spacing,
            expected=expected,
            against=self.against or listed.against,
        )

    @contextmanager
    def opened(self, *, weightless: bool = True) -> Iterator[LoadedTarget]:
        """Validates the options and loads the target. A model can be run inside this context."""
        if self.tracing.state and not self.against:
            raise RfcliError("--state SIZES is for the model of --against; an ONNX step graph takes INPUT=OUTPUT")
        if self.tracing.pairs and not (is_onnx(self.model) or (self.against and is_onnx(self.against.model))):
            raise RfcliError("--state INPUT=OUTPUT is for an ONNX step graph")
        if self.tracing.hop and not (is_onnx(self.model) or self.against):
            raise RfcliError("--hop is for an ONNX step graph, or for the model of --against")
        if (self.expected.max_length or 0) > _LONGEST_INPUT:
            raise RfcliError(f"--max-length may be at most {_LONGEST_INPUT:,}")
        if (self.expected.min_length or 1) > (self.expected.max_length or _LONGEST_INPUT):
            raise RfcliError(f"--min-length {self.expected.min_length} is above the longest length, so none is left")
        self._require_compatible(self.expected)
        is_stock = self._is_stock
        tracing = replace(self.tracing, hop=None, pairs=()) if self.against else self.tracing
        if (chunk := self.expected.chunk) and is_onnx(self.model) and (self.rate or not chunk.in_seconds):
            tracing = replace(tracing, chunk=ceil(chunk.positions(self.rate)))
        tracing = replace(tracing, named=self.expected.named, free=self.expected.free, padded=self.expected.padded)
        weightless = weightless and not self.against
        with opened(
            self.model, tracing, self.expected, weightless=weightless, applies_from=self.applies_from
        ) as loaded:
            self._require_compatible(self.expected.over(loaded.expected))
            if is_stock:
                STOCK.put(self._key, loaded.network)
            job = replace(self, expected=self.expected.over(loaded.expected))
            yield replace(loaded, network=job.adopted(loaded.network), expected=job.expected)

    def _require_compatible(self, expected: Expectations) -> None:
        if self.applies_from and expected.from_layer is not None:
            require_compatible(expected, has_stream=bool(self.against))

    def load(self) -> LoadedTarget:
        """Loads the target, from the cache if it is a stock model."""
        if cached := self._from_cache():
            return cached
        with self.opened() as loaded:
            return loaded

    def _from_cache(self) -> LoadedTarget | None:
        network = STOCK.get(self._key) if self._is_stock else None
        return network and LoadedTarget(self.adopted(network), self.expected)

    def cached(self, key: object, compute: Callable[[], T]) -> T:
        """Returns what a tool computes for this job, from the cache if it is a stock model."""
        if not self._is_stock:
            return compute()
        key = self._key, self._report_key, key
        if (found := STOCK.get(key)) is None:
            STOCK.put(key, found := compute())
        return cast(T, found)

    @property
    def _report_key(self) -> object:
        """The options that change a report, but not the layer list."""
        return self.name, str(written_rate(self.rate or Fraction())), self.spacing, self.expected

    @property
    def _is_stock(self) -> bool:
        return (
            not is_spec(self.model)
            and not isinstance(self.model, Network)
            and STOCK.keeps(None if self.against else self.model)
            and not self.expected.has_questions
        )

    @property
    def _key(self) -> object:
        return (
            self.model,
            replace(self.tracing, project=None),
            self.expected.layer,
            self.expected.from_layer if self.applies_from else None,
            self.expected.segments,
            self.expected.max_length,
            self.expected.is_for_any_size,
        )

    def verdict(self, *, enforced: bool, object_size: Extent | None = None) -> Verdict:
        return replace(self, applies_from=True)._verdict(enforced, object_size)

    def _verdict(self, enforced: bool, object_size: Extent | None) -> Verdict:
        if not self._is_stock:
            return self._fresh_verdict(enforced, object_size)
        key = self._key, self._report_key, enforced
        if cached := self._from_cache():
            verdict = verdict_on(cached, enforced=enforced, object_size=object_size)
            if cached.network.time_axis is None and verdict.gate.asks_nothing:
                return verdict  # Nothing would be examined further.
            if examined := STOCK.get(key):
                return Verdict.on(examined, verdict.gate)
        verdict = self._fresh_verdict(enforced, object_size)
        STOCK.put(key, replace(verdict.analysis))
        return verdict

    def _fresh_verdict(self, enforced: bool, object_size: Extent | None) -> Verdict:
        with self.opened() as loaded:
            verdict = verdict_on(loaded, enforced=enforced, object_size=object_size, has_stream=bool(self.against))
            if enforced and self.against:
                verdict = self._with_stream(loaded, verdict.analysis, verdict.gate)
            if enforced and verdict.passed and loaded.baseline is not None:
                loaded.baseline.trace.loaded_model.gpu.require_kernels_ran(loaded.network.name)
            return verdict

    def stream_verdict(self) -> Verdict:
        """Judges only whether the streaming version equals the model."""
        with self.opened() as loaded:
            verdict = self._with_stream(loaded, loaded.analysis(), Gate())
            mismatches = tuple(finding for finding in verdict.findings if finding.rule == STREAM_MISMATCH.name)
            return replace(verdict, judged=replace(verdict.judged, kept=mismatches))

    def _with_stream(self, loaded: LoadedTarget, analysis: Analysis, gate: Gate) -> Verdict:
        require_time_axis(loaded.network, "--against")
        loaded.network.require_same_axes("--against")
        if loaded.baseline is None or self.against is None:
            how = f"`rfcli export {self.model} -o model.py` makes one of a spec"
            raise RfcliError(f"--against runs the offline model too; {how}")
        from rfcli.stream.check import stream_check

        check = stream_check(loaded.baseline, analysis, self.against, self.tracing, chunk_of(loaded))
        return Verdict.on(
            replace(analysis, evidence=replace(analysis.evidence, stream=check)), replace(gate, streams=True)
        )

    @property
    def notes(self) -> list[str]:
        """What the user must know of a job whose `from` key does not count."""
        name = None if self.applies_from else self.expected.from_layer
        return [] if name is None else [not_applied(name)]

    def adopted(self, network: Network) -> Network:
        """Returns the network with the job's name, sample rate, spacing and notes."""
        network, rate, start = (
            replace(network, name=self.name or network.name),
            self.rate or network.rate,
            network.start,
        )
        at_the_input = replace(network, axes=start.input_axes) if start else network
        if self.rate:
            require_time_axis(at_the_input, "--rate")
        spacing = spacing_by_axis(at_the_input, self.spacing) if self.spacing else None
        if start is None:
            return replace(network, rate=rate, spacing=spacing, notes=(*network.notes, *self.notes))
        by_name = {axis: each for axis, each in zip(start.input_axes, spacing or ()) if each}
        return in_its_positions(network, start, rate, by_name)

    def analysis(self) -> Analysis:
        return self.without_questions().load().analysis()

    def analysis_from_its_start(self) -> Analysis:
        """Like `analysis`, but applies --from. No rule runs on it, so notes say what bypasses that layer."""
        analysis = replace(self, applies_from=True).analysis()
        network, start = analysis.network, analysis.network.start
        notes = [f"Not counted: {bypass_text(bypass, start.name)}." for bypass in start.bypasses] if start else []
        notes += [f"From {start.name}: {phrase}." for phrase in start.left_out] if start else []
        return replace(analysis, network=replace(network, notes=(*network.notes, *notes)))

    def without_questions(self) -> "Job":
        """Returns the job for a tool, whose layer list must follow all the signals that it can."""
        return replace(self, expected=self.expected.without_questions())


def verdict_on(
    loaded: LoadedTarget,
    *,
    enforced: bool,
    object_size: Extent | None = None,
    has_stream: bool = False,
    notes_lookahead: bool = True,
) -> Verdict:
    """Analyses and judges a target. A model that may pass is tested further. Without `enforced`, nothing fails."""
    network, expected = loaded.network, loaded.expected
    chunk = chunk_of(loaded) or 1
    gate = replace(_gate(network, expected, chunk, enforced), object_size=at_least(network, object_size, "--object"))
    gate = replace(gate, notes_lookahead=notes_lookahead)
    analysis = replace(loaded.analysis(), chunk=chunk)
    if enforced and gate.asks_nothing and expected.causal is None and not has_stream:
        raise RfcliError(_nothing_checked(network))
    if enforced and network.start and network.start.obstacle:
        problem = f"check must run the model from the layer of --from on, but {network.start.obstacle}"
        raise RfcliError(f"{network.name}: {problem}. Name another module")
    if loaded.baseline is not None:
        return _verdict_on_a_model(loaded.baseline, analysis, gate, expected)
    if gate.questions:
        from rfcli.analysis.layer_taints import answer_from_layers

        answers = tuple(answer_from_layers(analysis, question) for question in gate.questions)
        analysis = replace(analysis, evidence=Evidence(answers=answers))
    return Verdict.on(analysis, gate)


def _verdict_on_a_model(baseline: "Baseline", analysis: Analysis, gate: Gate, expected: Expectations) -> Verdict:
    from rfcli.gate import (
        Asked,
        require_known_frame,
        require_time_axis_is_sure,
        with_answers,
        with_evidence,
        with_measured_bypasses,
    )

    verdict = Verdict.on(analysis, replace(gate, questions=()))
    if analysis.network.rate or gate.max_latency:
        require_known_frame(baseline)
    if gate.enforced:
        require_time_axis_is_sure(baseline, analysis, causal=gate.causal)
    may_pass = bool(verdict.within_budget) or verdict.judged.excuse_a_leak or verdict.is_fast_enough
    may_pass = may_pass and (gate.rests_on_layers or not gate.questions)
    is_about_width = bool(gate.max_rf or not (gate.causal or verdict.gate.asks_nothing))
    asked = Asked(
        verdict.gate.max_lookahead if may_pass else None,
        gate.enforced and verdict.passed and is_about_width,
        expected.min_length or 1,
        expected.max_length,
        analysis.chunk,
        partial(is_ignored, gate, "soft-mask"),
    )
    examined = with_answers(baseline, with_evidence(baseline, analysis, asked), gate.questions, asked)
    loaded_model = baseline.trace.loaded_model
    never_run = (*loaded_model.left_out, *loaded_model.gpu.left_out())
    if unsaid := [part for part in never_run if part not in examined.evidence.left_out]:
        examined = replace(
            examined, evidence=replace(examined.evidence, left_out=(*examined.evidence.left_out, *unsaid))
        )
    if (start := analysis.network.start) and examined.evidence.scenarios:
        start = with_measured_bypasses(baseline, start, (result.scenario for result in examined.evidence.scenarios))
    if start:
        examined = replace(examined, network=replace(examined.network, start=start))
    if gate.is_stricter_than_causal and not may_pass and examined.lacks_a_pattern:
        gate = replace(gate, causal=False)  # The taints need no pattern, so they decide where the layer list has none.
    return verdict if examined is analysis else Verdict.on(examined, gate)


def _nothing_checked(network: Network) -> str:
    return (
        f"{network.name}: nothing was checked, since it has only {listing(network.axes)}, and no time axis. "
        f"Name one {how_to_name_time(network)}; or ask for --order raster, --blind-spot, --target, --max-rf or "
        "--no-holes. --no-causal passes it if every layer is known"
    )


def chunk_of(loaded: LoadedTarget) -> int | None:
    """Returns the length of --chunk in input steps, if it was given."""
    network = loaded.network
    chunk = positions(network, loaded.expected.chunk, "--chunk")
    if chunk and chunk.denominator > 1:
        whole = f"a whole number of {time_unit(network)}s"
        raise RfcliError(f"{network.name}: --chunk must be {whole}, but is {float(chunk):g}")
    return int(chunk) if chunk else None


def _gate(network: Network, expected: Expectations, chunk: int, enforced: bool) -> Gate:
    options = Options(network, expected)
    asked: dict[str, object] = {
        "--causal": expected.causal,
        "--max-lookahead": any(length for _, length in expected.max_lookahead or ()),
        "--lookahead": expected.lookahead,
        "--chunk": expected.chunk,
    }
    if options.is_raster and expected.max_latency:
        raise RfcliError(f"{network.name}: --max-latency is about time, and --order raster takes the place of that")
    asked = ({} if options.is_raster else asked) | {
        "--segments": expected.segments,
        "--max-latency": expected.max_latency,
    }
    for option in (option for option, value in asked.items() if value):
        require_time_axis(network, option)
    if expected.segments is not None and not 1 < len(expected.segments) <= _MOST_SEGMENTS:
        raise RfcliError(f"{network.name}: --segments takes 2 to {_MOST_SEGMENTS} lengths, such as 20,12,32")
    if sum(expected.segments or ()) > _LONGEST_PACKING:
        raise RfcliError(f"{network.name}: --segments may add up to at most {_LONGEST_PACKING:,}")
    max_rf = on_each_axis(network, expected.max_rf, "--max-rf", floor)
    if isinstance(max_rf, AxisLengths) and network.time_axis is not None:  # Such a model is resized along time only.
        raise RfcliError(f"{network.name}: --max-rf takes one length here, along time")
    stated = [] if options.is_raster or 0 not in options.judged else options.lookaheads(0)
    lookahead = max(0, min((question.budget + question.shared_budget for question in stated), default=0))
    latency = positions(network, expected.max_latency, "--max-latency")
    if latency is not None and latency < 1:
        raise RfcliError(f"{network.name}: --max-latency is below the least latency, one {time_unit(network)}")
    # A latency budget implies a lookahead budget, unless --causal or --max-lookahead says otherwise.
    is_implied = latency is not None and not stated and not expected.causal
    implied = floor(latency or 1) - 1 if latency is not None and not expected.causal else 0
    questions = questions_of(options, chunk, implied)
    return Gate(
        causal=options.checks_time and 0 in options.judged,
        max_lookahead=implied if is_implied else lookahead,
        has_lookahead_budget=not is_implied,
        states_lookahead=any(not question.is_strict for question in stated),
        max_latency=None if latency is None else floor(latency),
        target=on_each_axis(network, expected.target, "--target", ceil),
        max_rf=max_rf,
        no_holes=bool(expected.no_holes),
        ignore=expected.ignore,
        enforced=enforced,
        segments=expected.segments or (),
        questions=questions,
        free=unjudged(options, questions),
    )
