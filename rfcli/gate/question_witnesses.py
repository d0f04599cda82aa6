"""Puts one question to both witnesses in one scenario: the taint trace, and the running model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rfcli.analysis import Answer, Breach, Counterexample, CrossCheck
from rfcli.analysis.breaches import Applied, Traced, breach_of, lookahead_of
from rfcli.analysis.questions import MaxLookahead, Question
from rfcli.frontends.pytorch.trace import TaintTrace
from rfcli.gate.judged_tensors import JudgedTensors, Reading
from rfcli.gate.probe_witness import SCALES
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Around, HookPoint
from rfcli.network.taint import NONE, Node, Taint
from rfcli.probe.growth import Shape
from rfcli.probe.perturbation import Noise
from rfcli.probe.searches import Search, Signal, Trial, cross_check, positions_of

_UNCONFIRMED = "the trace gives only a bound here, by which {}; but in the running model that output does not move"
_NO_POSITIONS = "rfcli cannot tell which position each element of {} stands for. --pick or --layer chooses another"


def taint_for(question: Question, loaded_model: LoadedModel) -> Taint:
    positions = positions_of(loaded_model.inputs[question.input], question)
    return Taint(question.input, question.numbered(positions, positions.size), question.excludes)


@dataclass
class Hearing:
    """One question in one scenario."""

    question: Question
    loaded_model: LoadedModel
    names: Mapping[HookPoint, str]
    """The tensors that are judged."""
    signals: dict[HookPoint, Signal] = field(default_factory=dict)
    """Those whose positions are known."""
    traced: Traced | None = None
    doubt: str | None = None
    ahead: int | None = None
    wait: int | None = None

    @property
    def applied(self) -> Applied:
        first, own = (self.loaded_model.inputs[index] for index in (0, self.question.input))
        grid = tuple(first.axes.values()) if self.question.is_on_grid else (self.loaded_model.length,)
        return Applied(self.question, grid, positions_of(own, self.question).size)

    def by_trace(self, trace: TaintTrace, taint: int, tensors: JudgedTensors, choices: dict[object, int]) -> None:
        """Holds a trace against the rule. `choices` learns how each tensor is read, for runs that are not traced."""
        for hook_point, end in trace.ends.items():
            if hook_point not in self.names:
                continue
            readings = tensors.readings(self.question, self.loaded_model, hook_point, end.shape)
            if not readings:
                self.doubt = self.doubt or (
                    _NO_POSITIONS.format(self.names[hook_point]) if taint in end.reads else None
                )
                continue
            chosen, traced = self._likeliest(readings, end, taint, self.names[hook_point])
            choices[self._form(hook_point, end.shape)] = chosen
            self.signals[hook_point], self.traced = readings[chosen][1], self.traced or traced
            self._note_figures(readings[chosen][1], end, taint)

    def locate(self, shapes: Mapping[HookPoint, Shape], tensors: JudgedTensors, choices: Mapping[object, int]) -> None:
        """Finds the positions of the tensors that no trace of this scenario has shown."""
        for hook_point in self.names.keys() & shapes.keys() - self.signals.keys():
            readings = tensors.readings(self.question, self.loaded_model, hook_point, shapes[hook_point])
            chosen = choices.get(self._form(hook_point, shapes[hook_point]), 0)
            if readings:
                self.signals[hook_point] = readings[chosen if chosen < len(readings) else 0][1]

    def _form(self, hook_point: HookPoint, shape: Shape) -> object:
        return self.question, hook_point, len(shape), self.loaded_model.rows

    def _likeliest(self, readings: Sequence[Reading], end: Node, taint: int, name: str) -> tuple[int, Traced | None]:
        """Chooses the dimensions along which the reads differ. If rows are folded in, either order of them will do."""
        reads = end.reads.get(taint)
        varying = {dim for dim, size in enumerate(reads.highest.shape) if size > 1} if reads else set()
        dims = max((dims for dims, _ in readings), key=lambda dims: len(varying.intersection(dims)))
        is_padded = self.loaded_model.scenario.is_padded
        found = {
            index: breach_of(self.applied, end, taint, own, name, must_read=not is_padded)
            for index, (its_dims, signal) in enumerate(readings)
            if its_dims == dims and (own := signal.own_positions(end.shape)) is not None
        }
        return min(found.items(), key=lambda pair: pair[1].count if pair[1] else 0, default=(0, None))

    def _note_figures(self, signal: Signal, end: Node, taint: int) -> None:
        own, reads = signal.own_positions(end.shape), end.reads.get(taint)
        if own is None or reads is None or not isinstance(self.question, MaxLookahead):
            return
        self.ahead = larger(self.ahead, lookahead_of(self.applied, end, taint, own))
        if signal.length_fn and (starts := signal.starts(end.shape)) is not None:
            rate = self.question.rate
            waits = -(-(reads.highest + 1) * rate.denominator // rate.numerator) - starts
            self.wait = larger(self.wait, int(np.where(reads.highest > NONE, waits, 0).max()))

    def by_running(self, cuts: int, scales: Sequence[float], around: Around) -> tuple[Answer, CrossCheck]:
        """Tests the running model, first where the trace says that it breaks the rule, and gives the answer."""
        answer = Answer(self.question, self.loaded_model.scenario, doubt=self.doubt, ahead=self.ahead, wait=self.wait)
        traced, signals = self.traced, list(self.signals.values())
        if traced and traced.breach.falls_short:  # What the trace rules out, no weights can bring about.
            return replace(answer, breach=traced.breach), CrossCheck(0)
        trials = [
            Trial(Noise(scale, seed), cuts, traced.aimed if traced else ())
            for seed, scale in enumerate(SCALES if traced else scales)
        ]
        named = [replace(signal, name=self.names[signal.hook_point]) for signal in signals]
        claim = partial(Search.against, question=self.question)
        checked = cross_check(self.loaded_model.runnable, named, claim, trials, around) if named else CrossCheck(0)
        found, checked = checked.counterexample, replace(checked, counterexample=None)
        if found:
            return replace(answer, breach=self._breach(found)), checked
        if traced and checked.obstacle:
            return replace(answer, breach=traced.breach), checked
        if traced:
            doubt = _UNCONFIRMED.format(f"{traced.breach.output} may break the rule")
            return replace(answer, doubt=doubt, doubted=traced.breach.layer), checked
        return answer, checked

    def _breach(self, found: Counterexample) -> Breach:
        own, read = found.output or 0, found.input or 0
        applied = self.applied
        return Breach(
            found.name or "",
            own if self.question.needs_own_position else None,
            self.question.numbered(read, applied.count),
            None if self.question.excludes else int(applied.limit(np.array(own))),
            applied.grid,
            self.traced.breach.layer if self.traced else None,
            found.change,
            undoes_a_shift=self.traced is not None and self.traced.breach.undoes_a_shift,
        )

    def unread_limit(self, around: Around) -> str | None:
        """Says which tensor, in the running model, never reads as far as an exact lookahead demands."""
        applied, signals = self.applied, list(self.signals.values())
        limits = applied.limit(own := np.arange(applied.length))[applied.must_read(own)]
        if not limits.size or self.loaded_model.runnable.is_weightless:
            return None
        moved: set[int] = set()

        def claim(search: Search) -> None:
            if len(moved) < len(signals):
                moved.update(search.moved_by_their_limit(self.question))

        middle = limits.size // 2
        aimed = tuple(dict.fromkeys(limits[[middle, middle - 1, -1, 0]].tolist()))
        trials = [Trial(Noise(scale, seed), aimed=aimed) for seed, scale in enumerate(SCALES)]
        cross_check(self.loaded_model.runnable, signals, claim, trials, around)
        unmoved = (self.names[signal.hook_point] for index, signal in enumerate(signals) if index not in moved)
        return next((f"the running model does not show that {name} reads its newest tap" for name in unmoved), None)


def larger(first: int | None, second: int | None) -> int | None:
    return max((number for number in (first, second) if number is not None), default=None)
