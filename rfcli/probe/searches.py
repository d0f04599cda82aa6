"""Searches for a counterexample: an output that changes with a part of the input that it should not read."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import torch

from rfcli.analysis import Counterexample, CrossCheck
from rfcli.analysis.positions import along, due_samples, steps_along
from rfcli.analysis.questions import MaxLookahead, Question, Segments
from rfcli.errors import ModelRaised
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.padding import real_steps
from rfcli.model.runner import Around, HookPoint
from rfcli.network import TIME, LengthFunction
from rfcli.network.taint import Numbers
from rfcli.probe.perturbation import Noise, PerturbationRefused, Probe, replaced
from rfcli.probe.rounding import Difference

_WINDOWS_OF_ROOM = 4
"""An axis this many windows long has two spans a window apart that are clear of both its ends."""
_NO_RESPONSE = "its output overflows on noise, or does not move"
_SHAPE_VARIES = "the shape of its output depends on the input's values"
_NO_LIMIT = 1 << 62

_Breach = tuple[int, int, torch.Tensor]
"""The index of a signal, the input position that it reads against a rule, and how far its elements move."""


@dataclass(frozen=True)
class Signal:
    """A tensor of the model, and what is claimed of it."""

    layer: int
    hook_point: HookPoint
    dim: int | None = None
    """The tensor's time dimension."""
    length_fn: LengthFunction | None = None
    ahead: int | None = 0
    """How far past its due sample an output may read; None for any distance."""
    inner: int = 1
    outer: int = 1
    """Along `dim`, each step has `inner` elements, and all the steps come `outer` times."""
    row_dim: int | None = None
    window: tuple[int | None, ...] = ()
    """The claimed width of the receptive field along each axis; None where it is not local."""
    name: str | None = None
    """The name of the output, if the layer list does not have it."""
    positions: Numbers | None = field(default=None, compare=False)
    """Each element's own position, for a question that is not about the steps in time."""

    @property
    def has_steps(self) -> bool:
        return self.length_fn is not None and self.dim is not None

    def steps(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns each element's position in time, in a shape that broadcasts to the tensor."""
        assert self.dim is not None
        return _beside(steps_along(tensor.shape, self.dim, self.inner, self.outer), tensor)

    def starts(self, shape: Sequence[int]) -> Numbers | None:
        """Returns the first sample that each element stands for, from which its latency counts."""
        if self.length_fn is None or self.dim is None:
            return None
        jump = self.length_fn.jump
        return steps_along(shape, self.dim, self.inner, self.outer) * jump.numerator // jump.denominator

    def own_positions(self, shape: Sequence[int]) -> Numbers | None:
        """Returns each element's own position: the given one, or the sample at which it is due. None if unknown."""
        if self.positions is not None or not (self.length_fn and self.dim is not None and self.dim < len(shape)):
            return self.positions
        steps = steps_along(shape, self.dim, self.inner, self.outer)
        return due_samples(self.length_fn, int(steps.max()) + 1)[steps] if prod(shape) else None


@dataclass(frozen=True)
class Trial:
    """One random input, and the cuts to try on it. A cut replaces what lies past a limit of the rule."""

    noise: Noise = field(default_factory=Noise)
    cuts: int = 2
    """The number of cuts that the search chooses."""
    aimed: tuple[int, ...] = ()
    """The samples of further cuts, which are tried first."""
    chunk: int = 1


class Search:
    """One trial, with a method for each kind of claim."""

    def __init__(self, loaded_model: LoadedModel, signals: Sequence[Signal], trial: Trial, around: Around) -> None:
        self._loaded_model, self._signals, self._trial = loaded_model, signals, trial
        tensors, self._others = trial.noise.drawn(loaded_model)
        self.probe = Probe(loaded_model, [signal.hook_point for signal in signals], tensors, around)
        self._results = self.probe.base.results
        self.obstacle: str | None = None
        """Why some perturbation showed nothing. The search goes on, since another one may still show a leak."""

    def _on(self, tensors: Sequence[torch.Tensor]) -> Difference:
        try:
            difference = self.probe.on(tensors)
        except PerturbationRefused as refusal:
            self.obstacle = self.obstacle or refusal.message
            return Difference(self.probe.base, self.probe.base)
        if any(before.shape != after.shape for before, after in zip(self._results, difference.after.results)):
            self.obstacle = self.obstacle or _SHAPE_VARIES
        return difference

    def _with_replaced(self, axis: str, span: slice) -> Difference:
        return self._on(replaced(self._loaded_model.inputs, self.probe.base.inputs, self._others, axis, span))

    def _counterexample(
        self, index: int, output: int | None, sample: int | None, change: torch.Tensor
    ) -> Counterexample:
        shape, scale = self._loaded_model.inputs[0].shape, self._trial.noise.scale
        signal, scenario = self._signals[index], self._loaded_model.scenario
        return Counterexample(signal.layer, output, sample, float(change.max()), shape, scale, scenario, signal.name)

    def along_time(self) -> Counterexample | None:
        """Looks for an output that reads further past its due sample than is claimed."""
        questions = {
            index: MaxLookahead(budget=signal.ahead, chunk=self._trial.chunk)
            for index, signal in enumerate(self._signals)
            if signal.ahead is not None
        }
        return self._in_steps(self._breach(questions, self._with_the_first_input, self._trial.cuts))

    def across_segments(self) -> Counterexample | None:
        """Looks for an output that reads another segment of a packed input."""
        lengths = self._loaded_model.segments
        for question in (Segments(lengths=lengths), Segments(lengths=lengths, is_backwards=True)):
            questions = dict.fromkeys(range(len(self._signals)), question)
            if found := self._in_steps(self._breach(questions, self._with_the_first_input, None)):
                return replace(found, crosses_segments=True)
        return None

    def against(self, question: Question) -> Counterexample | None:
        """Looks for an output that breaks the question's rule. The counterexample has its own position."""
        cuts = None if isinstance(question, Segments) else self._trial.cuts
        found = self._breach(dict.fromkeys(range(len(self._signals)), question), [question.input], cuts)
        if found is None and not self.probe.has_moved:  # Only a model that responds at all shows anything.
            self._on(self._others)
        if found is None:
            return None
        index, read, change = found
        own = _beside(self._own(index), change).expand(change.shape)
        return self._counterexample(index, int(own[change > 0].min()), read, change)

    def moved_by_their_limit(self, question: Question) -> set[int]:
        """Returns the signals in which, at one of the aimed positions, an output reads the newest that it may."""
        moved = set()
        for position in self._trial.aimed:
            difference = self._with_changed(question, [question.input], position, only=True)
            for index, limit in self._limits(
                dict.fromkeys(range(len(self._signals)), question), question.input
            ).items():
                moved |= {index} if difference.change(index, limit == position).any() else set()
        return moved

    @property
    def _with_the_first_input(self) -> list[int]:
        inputs = enumerate(self._loaded_model.inputs)
        return [index for index, given in inputs if TIME in given.axes and not (given.is_constant or given.is_separate)]

    def _own(self, index: int) -> Numbers:
        own = self._signals[index].own_positions(self._results[index].shape)
        assert own is not None
        return own

    def _limits(self, questions: Mapping[int, Question], perturbed: int) -> dict[int, torch.Tensor]:
        """Returns, for each signal whose positions are known, each element's limit. Padding has none."""
        limits, inputs = {}, self._loaded_model.inputs
        for index, question in questions.items():
            result = self._results[index]
            if (own := self._signals[index].own_positions(result.shape)) is None:
                continue
            length, count = (positions_of(inputs[given], question).size for given in (0, perturbed))
            limits[index] = _beside(question.limit(own, length, count), result)
            if self._signals[index].positions is None:
                limits[index] = limits[index].where(self._at_real_steps(index, own), _NO_LIMIT)
        return limits

    def _with_changed(self, question: Question, inputs: Sequence[int], cut: int, *, only: bool = False) -> Difference:
        """Replaces these inputs from the position `cut` on, as the question counts them, or only there."""
        tensors = list(self.probe.base.inputs)
        for index in inputs:
            positions = positions_of(self._loaded_model.inputs[index], question)
            numbers = _beside(question.numbered(positions, positions.size), tensors[index])
            tensors[index] = self._others[index].where(numbers == cut if only else numbers >= cut, tensors[index])
        return self._on(tensors)

    def _breach(self, questions: Mapping[int, Question], inputs: Sequence[int], cuts: int | None) -> _Breach | None:
        """Tries so many cuts, or all, of those that lie just past some output's limit. `questions` is by signal."""
        limits = self._limits(questions, inputs[0])
        if not limits:
            return None
        question = next(iter(questions.values()))
        count, only = positions_of(self._loaded_model.inputs[inputs[0]], question).size, question.excludes
        tight = torch.cat([limit.flatten().cpu().long() + (not only) for limit in limits.values()]).clamp(min=0)
        chosen = tight[tight < count].bincount().nonzero().flatten().tolist()
        chosen = chosen if cuts is None else _chosen_cuts(chosen, cuts, self._trial.noise.seed)
        for cut in dict.fromkeys((*self._trial.aimed, *chosen)):
            difference = self._with_changed(question, inputs, cut, only=only)
            for index, limit in limits.items():
                if (change := difference.change(index, limit == cut if only else limit < cut)).any():
                    first = self._first_position(index, change) & (change > 0)
                    read, change = (
                        (cut, change) if only else self._furthest(question, inputs, index, cut, change * first)
                    )
                    return index, question.numbered(read, count), change
        return None

    def _first_position(self, index: int, change: torch.Tensor) -> torch.Tensor:
        """Marks the elements at the first position that has moved."""
        signal = self._signals[index]
        steps = signal.steps(change) if signal.positions is None else _beside(signal.positions, change)
        return steps == steps.expand(change.shape)[change > 0].min()

    def _furthest(
        self, question: Question, inputs: Sequence[int], index: int, cut: int, change: torch.Tensor
    ) -> tuple[int, torch.Tensor]:
        """Bisects for the furthest position that the moved elements read, and returns it with their change."""
        low, high, where = cut, positions_of(self._loaded_model.inputs[inputs[0]], question).size, change > 0
        while high - low > 1:
            middle = (low + high) // 2
            moved = self._with_changed(question, inputs, middle).change(index, where)
            low, high, change = (middle, high, moved) if moved.any() else (low, middle, change)
        return low, change

    def _in_steps(self, found: _Breach | None) -> Counterexample | None:
        if found is None:
            return None
        index, read, change = found
        steps = self._signals[index].steps(change).expand(change.shape)
        return self._counterexample(index, int(steps[change > 0].min()), read, change)

    def _at_real_steps(self, index: int, dues: Numbers) -> torch.Tensor:
        """Marks the elements that do not correspond to padding. Only these are judged."""
        signal, result, loaded_model = self._signals[index], self._results[index], self._loaded_model
        real = real_steps(loaded_model.inputs, self.probe.base.inputs, loaded_model.scenario).to(result.device)
        samples = _beside(dues, result).clamp(max=loaded_model.length - 1)
        if signal.row_dim is None or result.shape[signal.row_dim] != len(real):
            return real.all(0)[samples]
        return real[_along(torch.arange(len(real)), signal.row_dim, result), samples]

    def across_rows(self) -> Counterexample | None:
        """Looks for a row of the batch that reads another."""
        rows = self._loaded_model.rows or 1
        first, rest = (self._with_replaced("batch", span) for span in (slice(1), slice(1, None)))
        for index, (signal, result) in enumerate(zip(self._signals, self._results)):
            if signal.row_dim is None or signal.row_dim >= result.dim():
                continue
            if result.shape[signal.row_dim] == rows:
                is_first = _along(torch.arange(rows) == 0, signal.row_dim, result)
                change = first.change(index, ~is_first) + rest.change(index, is_first)
            else:  # Rows are merged with another dimension, so only an element that reads both parts shows mixing.
                change = _changed_by_both(first, rest, index)
            if change.any():
                return self._counterexample(index, None, None, change)
        return None

    def beyond_windows(self) -> Counterexample | None:
        """Looks for an output that reads two places further apart than its window."""
        axes = list(self._loaded_model.inputs[0].axes.items())
        for index, signal in enumerate(self._signals):
            for axis, (window, (name, length)) in enumerate(zip(signal.window, axes)):
                if not has_room(window, length):
                    continue
                assert window is not None
                last, edge = (length - window) // 2, length // (2 * _WINDOWS_OF_ROOM)
                spans = slice(edge, last + 1), slice(last + window, length - edge)
                before, after = (self._with_replaced(name, span) for span in spans)
                if (change := _changed_by_both(before, after, index)).any():
                    return replace(self._counterexample(index, None, None, change), axis=axis)
        return None


Claim = Callable[[Search], Counterexample | None]


def has_room(window: int | None, length: int) -> bool:
    """Whether a window's width can be tested. Padding may bring the two ends of a short axis together."""
    return window is not None and _WINDOWS_OF_ROOM * window <= length


def cross_check(
    loaded_model: LoadedModel,
    signals: Sequence[Signal],
    claim: Claim,
    trials: Sequence[Trial] = (Trial(),),
    around: Around = nullcontext,
) -> CrossCheck:
    """Tests a claim in each trial. Retries with positive noise if the model raises or does not respond.

    Only a trial that has compared the results at all its cuts can clear the model.
    """
    if loaded_model.is_weightless:
        return CrossCheck(0, obstacle="it has no weights to run with")
    runs, is_conclusive, obstacle = 0, False, None
    for is_positive in (False, True):
        for trial in trials:
            try:
                noise = replace(trial.noise, is_positive=is_positive)
                search = Search(loaded_model, signals, replace(trial, noise=noise), around)
            except ModelRaised as error:
                obstacle = obstacle or error.message
                continue
            counterexample = claim(search)
            runs += search.probe.runs
            if counterexample:
                return CrossCheck(runs, counterexample)
            obstacle = obstacle or search.obstacle
            # With a single run there was nothing to replace: every output may read all of so short an input.
            is_conclusive |= not search.obstacle and (search.probe.has_moved or search.probe.runs == 1)
        if is_conclusive:
            return CrossCheck(runs)
    return CrossCheck(runs, obstacle=obstacle or _NO_RESPONSE)


def positions_of(given: Input, question: Question) -> Numbers:
    """Returns the position of each element of an input: in time, or in its grid."""
    if not question.is_on_grid:
        return along(np.arange(given.axes[TIME]), given.layout.index("T"), len(given.shape))
    shape = [size if dim in given.axis_dims else 1 for dim, size in enumerate(given.shape)]
    return np.arange(prod(shape)).reshape(shape)


def _beside(values: Numbers, tensor: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(values, device=tensor.device)


def _along(values: torch.Tensor, dim: int, tensor: torch.Tensor) -> torch.Tensor:
    return values.reshape([-1 if other == dim else 1 for other in range(tensor.dim())]).to(tensor.device)


def _changed_by_both(first: Difference, second: Difference, index: int) -> torch.Tensor:
    """Returns the change of the elements that both perturbations affect; 0 for the others."""
    change = first.change(index)
    return change.minimum(second.change(index, change > 0))


def _chosen_cuts(cuts: list[int], count: int, seed: int) -> list[int]:
    """Picks cuts: one past the middle, the borders, then random ones. The seed shifts them to other phases."""
    if not cuts:
        return []
    inner = (5 * len(cuts) // 8) & ~1  # This cut is odd, so no chunk of an even size ends there.
    places = [inner + seed, len(cuts) - 1, 0, len(cuts) // 2 - 1 - seed]
    rng = random.Random(seed)
    places = places[2 * (seed % 2) :] + places[: 2 * (seed % 2)] + [rng.randrange(len(cuts)) for _ in range(count)]
    return list(dict.fromkeys(cuts[place % len(cuts)] for place in places))[:count]
