"""Runs the recurrence over every axis of a network."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from rfcli.analysis.answers import SignalFigures
from rfcli.analysis.borders import BorderLeak, BorderReads, border_leaks, border_reads
from rfcli.analysis.evidence import NO_EVIDENCE, Evidence, Variant
from rfcli.analysis.field import Field, fields_along, narrowest_windows
from rfcli.analysis.heads import Reported, reported_layers
from rfcli.analysis.latency import SIGNAL_WAIT, Latency, latency_of
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import INPUT, TIME, Change, Network, Reach, edited
from rfcli.units import AxisLengths

_GROWTH_FACTOR = 1.5
"""The ratio of lengths and lookaheads that shows growth. Below 2, as the longest trace may be only twice the given."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """A network with the fields of all its layers, the layers to report, and the evidence from further runs."""

    network: Network
    fields: list[tuple[Field, ...]]
    """The fields, indexed by layer and then by axis."""
    reported: list[Reported]
    chunk: int = 1
    """The number of samples that arrive at a time."""
    evidence: Evidence = NO_EVIDENCE

    @cached_property
    def timing(self) -> Lookahead | None:
        """The lookahead of every layer; None without a time axis."""
        time = self.network.time_axis
        return None if time is None else Lookahead(self.network, time, [field[time] for field in self.fields])

    @cached_property
    def border_reads(self) -> dict[int, BorderReads]:
        """The border copies that reach each reported layer; empty without a time axis."""
        return {end.layer: border_reads(self.timing, end.layer) for end in self.reported if self.timing}

    @cached_property
    def border_leaks(self) -> dict[int, list[BorderLeak]]:
        """The leaks at the border, by reported layer."""
        timing, ends = self.timing, (end.layer for end in self.reported)
        return {end: border_leaks(timing, end, self.border_reads[end], self.chunk) if timing else [] for end in ends}

    @cached_property
    def narrowest(self) -> list[tuple[int | None, ...]]:
        """The min RF, indexed by layer and then by axis: the window along the path that has the smallest one."""
        return list(zip(*(narrowest_windows(self.network, *along) for along in enumerate(zip(*self.fields)))))

    @property
    def heads(self) -> list[int]:
        """The first layer of each head that the verdict leaves out."""
        return sorted({end.head for end in self.reported if end.head is not None})

    @property
    def is_unknown(self) -> bool:
        """Whether some reported layer cannot be modelled."""
        return any(field.reach == Reach.UNKNOWN for end in self.reported for field in self.fields[end.layer])

    @property
    def lacks_a_pattern(self) -> bool:
        """Whether some reported layer is unknown, or has figures that hold at one size only."""
        return self.is_unknown or any(field.at_one_size for end in self.reported for field in self.fields[end.layer])

    @property
    def judged_axes(self) -> list[int]:
        """The axes that a target applies to: the time axis alone, where there is one."""
        time = self.network.time_axis
        return list(range(len(self.network.axes))) if time is None else [time]

    def by_axis(self, length: int) -> dict[int, int]:
        """Returns a target or a bound for each axis that it applies to."""
        if isinstance(length, AxisLengths):
            return {axis: each for axis, each in enumerate(length.by_axis) if each}
        return dict.fromkeys(self.judged_axes, length)

    def local_lookahead(self, layer: int) -> int | None:
        """Returns the lookahead of the layer's local window, ignoring any wider reach."""
        lead = self.timing.lead_in_chunks(layer, self.chunk) if self.timing else None
        return None if lead is None else max(lead, 0)

    def lookahead(self, layer: int) -> int | None:
        """Returns the layer's lookahead; None without a time axis, and where it may read any distance ahead."""
        if self.timing is None or self.timing.fields[layer].reach > Reach.PAST:
            return None
        if any(leak.widespread for leak in self.border_leaks.get(layer, ())):
            return None
        return self.local_lookahead(layer)

    def worst_lookahead(self, reported: int) -> int | None:
        """Returns the largest lookahead over all outputs, borders and variants; None where no bound is known."""
        if self.evidence.has_unbounded_leak(reported) or self.lookahead_grows:
            return None
        others = (variant.analysis.worst_lookahead(end) for variant, end in self._counterparts(reported))
        return _max_if_all_known([self._own_worst(reported), *others])

    @cached_property
    def lookahead_in_eval(self) -> int | None:
        """The largest lookahead over all reported layers, borders and eval-mode variants; None if no bound is known."""
        ends = [end.layer for end in self.reported]
        has_leak = partial(self.evidence.has_unbounded_leak, in_training=False, across_rows=False)
        if any(map(has_leak, ends)) or self.lookahead_grows:
            return None
        others = (variant.analysis.lookahead_in_eval for variant in self.evidence.variants if not variant.training)
        return _max_if_all_known([*map(self._own_worst, ends), *others])

    @cached_property
    def lookahead_grows(self) -> bool:
        """Whether the lookahead is far larger on the longest input than on any much shorter one."""
        if self.network.reads_further_in_longer_chunks:
            return True
        in_eval = [self, *(variant.analysis for variant in self.evidence.variants if not variant.training)]
        if self.timing is None or len(in_eval) == 1:
            return False
        lookaheads = [
            (trace.network.layers[INPUT].size[self.timing.axis] or 0, trace._own_worst(end.layer) or 0)
            for trace in in_eval
            for end in trace.reported
        ]
        return grows_with_length(lookaheads)

    def _own_worst(self, reported: int) -> int | None:
        if self.timing is None or self.timing.fields[reported].reach > Reach.PAST:
            return None
        return _max_if_all_known(
            [self.local_lookahead(reported), *(leak.ahead for leak in self.border_leaks[reported])]
        )

    def is_causal(self, reported: int, budget: int = 0) -> bool | None:
        """Whether no output reads more than `budget` ahead. None without a time axis, and where that is unknown."""
        if self.timing is None:
            return None
        if self.evidence.has_unbounded_leak(reported) or self.lookahead_grows:
            return False
        # A cross-check stops at its first counterexample, so it has cleared no other output.
        if self.timing.fields[reported].reach == Reach.UNKNOWN or self.evidence.counterexample:
            return None
        worst = self._own_worst(reported)
        verdicts: list[bool | None] = [worst is not None and worst <= budget]
        verdicts += [variant.analysis.is_causal(end, budget) for variant, end in self._counterparts(reported)]
        verdicts += [None for _ in self.evidence.unknown]
        return False if False in verdicts else None if None in verdicts else True

    def is_causal_in_every_signal(self, reported: int) -> bool | None:
        """Like `is_causal`, but also takes in the signals that the layer list does not follow, unless they are free."""
        verdicts = [self.is_causal(reported), *(answer.is_causal for answer in self.evidence.separate_lookaheads)]
        verdicts += [None] * self._has_an_unjudged_signal
        return False if False in verdicts else None if None in verdicts else True

    @property
    def _has_an_unjudged_signal(self) -> bool:
        """Whether a signal in time is not free, and neither the layer list nor a question gives its lookahead."""
        answered = {answer.question.input for answer in self.evidence.separate_lookaheads}
        return any(
            given.is_separate and TIME in dict(given.axes) and not given.is_free and index not in answered
            for index, given in self.network.signals.items()
        )

    def signal_lookahead(self, figures: SignalFigures) -> int | None:
        """Returns one signal's lookahead in its own steps; None if that has no bound or is not known."""
        for answer in (each for each in self.evidence.separate_lookaheads if each.question.input == figures.index):
            is_known = not (answer.doubt or answer.has_no_bound or (answer.breach and not answer.breach.layer))
            return max(0, answer.ahead or 0) if is_known else None
        # At another rate, the signal's own trace does not know when its steps arrive.
        return figures.analysis.lookahead_in_eval if figures.analysis and figures.input.rate == 1 else None

    def latency(self, reported: int) -> Latency | None:
        """Returns the longest wait over all outputs, borders and eval-mode variants; None where no bound is known."""
        evidence = self.evidence
        is_doubted = evidence.counterexample or any(not remark.scenario.training for remark in evidence.unknown)
        is_doubted = is_doubted or self.lookahead_grows
        is_doubted = is_doubted or (self._has_an_unjudged_signal and bool(evidence.signals))
        if self.timing is None or is_doubted or evidence.has_unbounded_leak(reported, in_training=False):
            return None
        worst = latency_of(self.timing, reported, self.border_reads[reported])
        for variant, end in self._counterparts(reported):
            if worst and not variant.training:
                other = variant.analysis.latency(end)
                worst = other and (replace(other, when=variant.when) if other.samples > worst.samples else worst)
        for answer in evidence.separate_lookaheads:
            if answer.doubt or answer.has_no_bound or (answer.breach and not answer.breach.layer):
                return None
            worst = worst and worst.with_wait(
                f"the wait for {answer.question.name}", (answer.wait or 0) - worst.samples, SIGNAL_WAIT
            )
        if worst and (stream := evidence.stream):
            return worst.with_wait(f"the delay of {stream.name}", stream.wait - worst.samples)
        return worst

    @cached_property
    def worst_latency(self) -> Latency | None:
        """The longest latency of any reported layer; None if one of them has no known bound."""
        latencies = [self.latency(end.layer) for end in self.reported]
        return max(filter(None, latencies), key=lambda latency: latency.samples) if all(latencies) else None

    def _counterparts(self, reported: int) -> Iterator[tuple[Variant, int]]:
        """Yields each variant with its counterpart of the reported layer.

        A training variant of unknown causality is skipped, since the cross-check judges it.
        """
        position = [end.layer for end in self.reported].index(reported)
        for variant in self.evidence.variants:
            other = variant.analysis
            for end in [other.reported[position]] if len(other.reported) == len(self.reported) else other.reported:
                if not (variant.training and other.is_causal(end.layer) is None):
                    yield variant, end.layer

    def feeding_reported(self) -> list[int]:
        return self.network.feeding(reported.layer for reported in self.reported)

    def of(self, network: Network) -> "Analysis":
        """Returns the analysis of a network with the same layers, but other steps or length functions."""
        return self if network is self.network else Analysis(network, _fields(network), self.reported, self.chunk)

    def after(self, changes: Iterable[Change]) -> "Analysis":
        """Returns the analysis of the changed network, with the same layers reported."""
        network, moved = edited(self.network, changes)
        reported = [replace(end, layer=moved[end.layer], head=None) for end in self.reported]
        return Analysis(network, _fields(network), reported, self.chunk)


def analyse(network: Network, layer: str | None = None, chunk: int = 1, like: Analysis | None = None) -> Analysis:
    """Analyses a network. `layer` names the layer or module to report in place of the outputs.

    `like` is an analysis of the same layers, whose fields are reused.
    """
    fields = like.fields if like else _fields(network)
    named = [] if layer is None else [Reported(*layer_and_name) for layer_and_name in network.find_each(layer).items()]
    reported = named or reported_layers(network, fields)
    return Analysis(network, fields, reported, chunk)


def grows_with_length(lookaheads: Sequence[tuple[int, int]]) -> bool:
    """Whether, of these lengths with their lookaheads, the longest has a far larger one than any much shorter."""
    longest, at_longest = max(lookaheads, default=(0, 0))
    at_shorter = max((ahead for length, ahead in lookaheads if _GROWTH_FACTOR * length <= longest), default=0)
    return 0 < _GROWTH_FACTOR * at_shorter < at_longest


def _max_if_all_known(aheads: list[int | None]) -> int | None:
    return None if None in aheads else max(ahead or 0 for ahead in aheads)


def _fields(network: Network) -> list[tuple[Field, ...]]:
    return list(zip(*(fields_along(network, axis) for axis in range(len(network.axes)))))
