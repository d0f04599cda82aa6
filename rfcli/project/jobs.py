"""Takes a target with its options to a verdict. The command line and the Python API both call this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil, floor
from typing import Any

from rfcli.analysis import Analysis
from rfcli.errors import Place, RfcliError, listing
from rfcli.expectations import Expectations
from rfcli.model.options import Against, TraceOptions, is_onnx
from rfcli.network import Network
from rfcli.project.cache import STOCK
from rfcli.project.targets import LoadedTarget, is_spec, opened
from rfcli.rules import Gate, Verdict
from rfcli.rules.stream_mismatch import STREAM_MISMATCH
from rfcli.units import Length, step_name, written_rate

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

    def over(self, listed: "Job") -> "Job":
        """Returns this job with its unset options filled in from the config file's entry."""
        tracing, expected = self.tracing.over(listed.tracing), self.expected.over(listed.expected)
        return replace(
            listed,
            tracing=tracing,
            rate=self.rate or listed.rate,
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
        is_stock = self._is_stock
        tracing = replace(self.tracing, hop=None, pairs=()) if self.against else self.tracing
        if (chunk := self.expected.chunk) and is_onnx(self.model) and (self.rate or not chunk.in_seconds):
            tracing = replace(tracing, chunk=ceil(chunk.positions(self.rate)))
        with opened(self.model, tracing, self.expected, weightless=weightless and not self.against) as loaded:
            if is_stock:
                STOCK.put(self._key, loaded.network)
            yield replace(loaded, network=self.adopted(loaded.network), expected=self.expected.over(loaded.expected))

    def load(self) -> LoadedTarget:
        """Loads the target, from the cache if it is a stock model."""
        if cached := self._from_cache():
            return cached
        with self.opened() as loaded:
            return loaded

    def _from_cache(self) -> LoadedTarget | None:
        network = STOCK.get(self._key) if self._is_stock else None
        return network and LoadedTarget(self.adopted(network), self.expected)

    @property
    def _is_stock(self) -> bool:
        return (
            not is_spec(self.model)
            and not isinstance(self.model, Network)
            and STOCK.keeps(None if self.against else self.model)
        )

    @property
    def _key(self) -> object:
        return (
            self.model,
            replace(self.tracing, project=None),
            self.expected.layer,
            self.expected.segments,
            self.expected.max_length,
            self.expected.is_for_any_size,
        )

    def verdict(self, *, enforced: bool, object_size: Length | None = None) -> Verdict:
        if not self._is_stock:
            return self._fresh_verdict(enforced, object_size)
        key = self._key, self.name, str(written_rate(self.rate or Fraction())), self.expected, enforced
        if cached := self._from_cache():
            verdict = verdict_on(cached, enforced=enforced, object_size=object_size)
            if cached.network.time_axis is None and verdict.gate.asks_nothing:
                return verdict  # Nothing would be examined further.
            if examined := STOCK.get(key):
                return Verdict.on(examined, verdict.gate)
        verdict = self._fresh_verdict(enforced, object_size)
        STOCK.put(key, replace(verdict.analysis))
        return verdict

    def _fresh_verdict(self, enforced: bool, object_size: Length | None) -> Verdict:
        with self.opened() as loaded:
            verdict = verdict_on(loaded, enforced=enforced, object_size=object_size, has_stream=bool(self.against))
            return self._with_stream(loaded, verdict.analysis, verdict.gate) if enforced and self.against else verdict

    def stream_verdict(self) -> Verdict:
        """Judges only whether the streaming version equals the model."""
        with self.opened() as loaded:
            verdict = self._with_stream(loaded, loaded.analysis(), Gate())
            mismatches = tuple(finding for finding in verdict.findings if finding.rule == STREAM_MISMATCH.name)
            return replace(verdict, judged=replace(verdict.judged, kept=mismatches))

    def _with_stream(self, loaded: LoadedTarget, analysis: Analysis, gate: Gate) -> Verdict:
        require_time_axis(loaded.network, "--against")
        if loaded.baseline is None or self.against is None:
            how = f"`rfcli export {self.model} -o model.py` makes one of a spec"
            raise RfcliError(f"--against runs the offline model too; {how}")
        from rfcli.stream.check import stream_check

        check = stream_check(loaded.baseline, analysis, self.against, self.tracing, chunk_of(loaded))
        return Verdict.on(
            replace(analysis, evidence=replace(analysis.evidence, stream=check)), replace(gate, streams=True)
        )

    def adopted(self, network: Network) -> Network:
        """Returns the network with the job's name and sample rate."""
        if self.rate:
            require_time_axis(network, "--rate")
        return replace(network, name=self.name or network.name, rate=self.rate or network.rate)

    def analysis(self) -> Analysis:
        return self.load().analysis()


def verdict_on(
    loaded: LoadedTarget,
    *,
    enforced: bool,
    object_size: Length | None = None,
    has_stream: bool = False,
    notes_lookahead: bool = True,
) -> Verdict:
    """Analyses and judges a target. A model that may pass is tested further. Without `enforced`, nothing fails."""
    network, expected = loaded.network, loaded.expected
    gate = replace(_gate(network, expected, enforced), object_size=at_least(network, object_size, "--object"))
    gate = replace(gate, notes_lookahead=notes_lookahead)
    analysis = replace(loaded.analysis(), chunk=chunk_of(loaded) or 1)
    verdict = Verdict.on(analysis, gate)
    if enforced and gate.asks_nothing and expected.causal is None and not has_stream:
        raise RfcliError(_nothing_checked(network))
    if loaded.baseline is None:
        return verdict
    from rfcli.gate import Asked, require_known_frame, require_time_axis_is_sure, with_evidence

    if network.rate or gate.max_latency:
        require_known_frame(loaded.baseline)
    if enforced:
        require_time_axis_is_sure(loaded.baseline, analysis, causal=gate.causal)
    may_pass = bool(verdict.within_budget) or verdict.judged.excuse_a_leak or verdict.is_fast_enough
    rests_on_width = enforced and verdict.passed and bool(gate.max_rf or not (gate.causal or gate.asks_nothing))
    asked = Asked(
        verdict.gate.max_lookahead if may_pass else None, rests_on_width, expected.min_length or 1, expected.max_length
    )
    examined = with_evidence(loaded.baseline, analysis, asked)
    return verdict if examined is analysis else Verdict.on(examined, gate)


def _nothing_checked(network: Network) -> str:
    return (
        f"{network.name}: nothing was checked, since it has only {listing(network.axes)}, and no time axis. "
        f"Name one {_how_to_name_time(network)}; or ask for --target, --max-rf or --no-holes. "
        "--no-causal passes it if every layer is known"
    )


def chunk_of(loaded: LoadedTarget) -> int | None:
    """Returns the length of --chunk in input steps, if it was given."""
    network = loaded.network
    chunk = positions(network, loaded.expected.chunk, "--chunk")
    if chunk and chunk.denominator > 1:
        whole = f"a whole number of {step_name(network.rate)}s"
        raise RfcliError(f"{network.name}: --chunk must be {whole}, but is {float(chunk):g}")
    return int(chunk) if chunk else None


def _gate(network: Network, expected: Expectations, enforced: bool) -> Gate:
    asked: dict[str, object] = {
        "--causal": expected.causal,
        "--max-lookahead": expected.max_lookahead,
        "--chunk": expected.chunk,
    }
    asked |= {"--segments": expected.segments, "--max-latency": expected.max_latency}
    for option in (option for option, value in asked.items() if value):
        require_time_axis(network, option)
    if expected.segments is not None and not 1 < len(expected.segments) <= _MOST_SEGMENTS:
        raise RfcliError(f"{network.name}: --segments takes 2 to {_MOST_SEGMENTS} lengths, such as 20,12,32")
    if sum(expected.segments or ()) > _LONGEST_PACKING:
        raise RfcliError(f"{network.name}: --segments may add up to at most {_LONGEST_PACKING:,}")
    max_rf = positions(network, expected.max_rf, "--max-rf")
    lookahead = floor(positions(network, expected.max_lookahead, "--max-lookahead") or 0)
    latency = positions(network, expected.max_latency, "--max-latency")
    if latency is not None and latency < 1:
        raise RfcliError(f"{network.name}: --max-latency is below the least latency, one {step_name(network.rate)}")
    # A latency budget implies a lookahead budget, unless --causal or --max-lookahead says otherwise.
    is_implied = latency is not None and expected.max_lookahead is None and not expected.causal
    return Gate(
        causal=network.time_axis is not None and expected.causal is not False,
        max_lookahead=floor(latency or 1) - 1 if is_implied else lookahead,
        has_lookahead_budget=not is_implied,
        states_lookahead=expected.max_lookahead is not None and network.time_axis is not None,
        max_latency=None if latency is None else floor(latency),
        target=at_least(network, expected.target, "--target"),
        max_rf=None if max_rf is None else max(1, floor(max_rf)),
        no_holes=bool(expected.no_holes),
        ignore=expected.ignore,
        enforced=enforced,
        segments=expected.segments or (),
    )


def at_least(network: Network, length: Length | None, option: str) -> int | None:
    """Converts a length to input positions, rounding up."""
    exact = positions(network, length, option)
    return None if exact is None else ceil(exact)


def positions(network: Network, length: Length | None, option: str) -> Fraction | None:
    """Converts a length or a duration to input positions. `option` is named in the error message."""
    if length and length.in_seconds:
        require_time_axis(network, f"a duration for {option}")
        if network.rate is None:
            where = "--rate, or `rate:` in the spec" if network.syntax == "yaml" else "--rate"
            raise RfcliError(f"{network.name}: a duration for {option} needs a sample rate; give {where}")
    return length.positions(network.rate) if length else None


def require_time_axis(network: Network, what: str) -> None:
    if network.time_axis is None:
        has = f"{network.name} has only {listing(network.axes)}"
        raise RfcliError(f"{what} needs a time axis, but {has}; name one {_how_to_name_time(network)}")


def _how_to_name_time(network: Network) -> str:
    if network.syntax == "yaml":
        return f"in the spec, such as `axes: [{', '.join([*network.axes[:-1], 'time'])}]`"
    return "with a T in --layout, such as --layout NCHT"
