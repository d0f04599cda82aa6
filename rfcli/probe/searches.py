"""Searches for a counterexample: an output that changes with a part of the input that it should not read."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from rfcli.analysis import Counterexample, CrossCheck
from rfcli.errors import ModelRaised
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.padding import real_steps
from rfcli.model.runner import Around, HookPoint
from rfcli.network import TIME, LengthFunction
from rfcli.probe.perturbation import Noise, Probe, replaced
from rfcli.probe.rounding import Difference

_WINDOWS_OF_ROOM = 4
"""An axis this many windows long has two spans a window apart that are clear of both its ends."""
_NO_RESPONSE = "its output overflows on noise, or does not move"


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

    @property
    def has_steps(self) -> bool:
        return self.length_fn is not None and self.dim is not None

    def steps(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns each element's position in time, in a shape that broadcasts to the tensor."""
        assert self.dim is not None
        size = tensor.shape[self.dim]
        steps = torch.arange(size) // self.inner % max(1, size // (self.inner * self.outer))
        return _along(steps, self.dim, tensor)


@dataclass(frozen=True)
class Trial:
    """One random input, and the cuts to try on it. A cut replaces the input from some sample to the end."""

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

    def _with_replaced(self, axis: str, span: slice) -> Difference:
        return self.probe.on(replaced(self._loaded_model.inputs, self.probe.base.inputs, self._others, axis, span))

    def _counterexample(
        self, index: int, output: int | None, sample: int | None, change: torch.Tensor
    ) -> Counterexample:
        shape, scale = self._loaded_model.inputs[0].shape, self._trial.noise.scale
        signal, scenario = self._signals[index], self._loaded_model.scenario
        return Counterexample(signal.layer, output, sample, float(change.max()), shape, scale, scenario, signal.name)

    def _timed(self, chunk: int) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """Returns, by signal index, each element's time step and the sample at which each step is due."""
        timed = {}
        for index, (signal, result) in enumerate(zip(self._signals, self._results)):
            if signal.length_fn and signal.dim is not None and signal.dim < result.dim() and result.numel():
                steps = signal.steps(result)
                timed[index] = steps, _due_samples(signal.length_fn, int(steps.max()) + 1, chunk).to(steps.device)
        return timed

    def along_time(self) -> Counterexample | None:
        """Looks for an output that reads further past its due sample than is claimed."""
        length, newest, judged = self._loaded_model.length, {}, {}
        for index, (steps, dues) in self._timed(self._trial.chunk).items():
            if (ahead := self._signals[index].ahead) is not None:
                newest[index], judged[index] = (dues + ahead)[steps], self._at_real_steps(index, steps)
        tight = {cut for index in newest for cut in _cuts_after(newest[index], judged[index]) if cut < length}
        for cut in (*self._trial.aimed, *_chosen_cuts(sorted(tight), self._trial.cuts, self._trial.noise.seed)):
            difference = self._with_replaced(TIME, slice(cut, None))
            for index in newest:
                if (change := difference.change(index, (newest[index] < cut) & judged[index])).any():
                    steps = self._signals[index].steps(change)
                    output = int(steps.expand(change.shape)[change > 0].min())
                    return self._furthest_input(index, output, (steps == output) & judged[index], cut, change)
        return None

    def _at_real_steps(self, index: int, steps: torch.Tensor) -> torch.Tensor:
        """Marks the elements that do not correspond to padding. Only these are judged."""
        signal, result, loaded_model = self._signals[index], self._results[index], self._loaded_model
        assert signal.length_fn is not None
        real = real_steps(loaded_model.inputs, self.probe.base.inputs, loaded_model.scenario).to(result.device)
        samples = (
            _due_samples(signal.length_fn, int(steps.max()) + 1, 1)
            .clamp(max=loaded_model.length - 1)
            .to(result.device)[steps]
        )
        if signal.row_dim is None or result.shape[signal.row_dim] != len(real):
            return real.all(0)[samples]
        return real[_along(torch.arange(len(real)), signal.row_dim, result), samples]

    def _furthest_input(
        self, index: int, output: int, where: torch.Tensor, cut: int, change: torch.Tensor
    ) -> Counterexample:
        """Bisects for the latest input sample that the output reads, and returns the counterexample."""
        low, high, change = cut, self._loaded_model.length, change * where
        while high - low > 1:
            middle = (low + high) // 2
            moved = self._with_replaced(TIME, slice(middle, None)).change(index, where)
            low, high, change = (middle, high, moved) if moved.any() else (low, middle, change)
        return self._counterexample(index, output, low, change)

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

    def across_segments(self) -> Counterexample | None:
        """Looks for an output that reads another segment of a packed input."""
        ends, timed = list(accumulate(self._loaded_model.segments)), self._timed(1)
        for start, stop in zip([0, *ends], ends):
            difference = self._with_replaced(TIME, slice(start, stop))
            for index, (steps, dues) in timed.items():
                dues = dues.clamp(max=ends[-1] - 1)
                if (change := difference.change(index, ((dues < start) | (dues >= stop))[steps])).any():
                    counterexample = self._counterexample(
                        index, int(steps.expand(change.shape)[change > 0].min()), start, change
                    )
                    return replace(counterexample, crosses_segments=True)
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
    """Tests a claim in each trial. Retries with positive noise if the model raises or does not respond."""
    if loaded_model.is_weightless:
        return CrossCheck(0, obstacle="it has no weights to run with")
    runs, has_moved, obstacle = 0, False, None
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
            # With a single run there was nothing to replace: every output may read all of so short an input.
            has_moved = has_moved or search.probe.has_moved or search.probe.runs == 1
        if has_moved:
            return CrossCheck(runs)
    return CrossCheck(runs, obstacle=obstacle or _NO_RESPONSE)


def _along(values: torch.Tensor, dim: int, tensor: torch.Tensor) -> torch.Tensor:
    return values.reshape([-1 if other == dim else 1 for other in range(tensor.dim())]).to(tensor.device)


def _changed_by_both(first: Difference, second: Difference, index: int) -> torch.Tensor:
    """Returns the change of the elements that both perturbations affect; 0 for the others."""
    change = first.change(index)
    return change.minimum(second.change(index, change > 0))


def _due_samples(length_fn: LengthFunction, count: int, chunk: int) -> torch.Tensor:
    """Returns the sample at which each output is due. No output is due before the first sample."""
    outputs, period = torch.arange(count), len(length_fn.shortest)
    dues = (
        torch.tensor(list(map(length_fn.due, range(period))))[outputs % period] + outputs // period * length_fn.advance
    )
    return (dues // chunk * chunk + chunk - 1).clamp(min=0)


def _cuts_after(newest: torch.Tensor, judged: torch.Tensor) -> list[int]:
    """Returns the first sample that each judged output must not read."""
    return list((newest.expand(judged.shape)[judged].unique() + 1).tolist())


def _chosen_cuts(cuts: list[int], count: int, seed: int) -> list[int]:
    """Picks cuts: one past the middle, the borders, then random ones. The seed shifts them to other phases."""
    if not cuts:
        return []
    inner = (5 * len(cuts) // 8) & ~1  # This cut is odd, so no chunk of an even size ends there.
    places = [inner + seed, len(cuts) - 1, 0, len(cuts) // 2 - 1 - seed]
    rng = random.Random(seed)
    places = places[2 * (seed % 2) :] + places[: 2 * (seed % 2)] + [rng.randrange(len(cuts)) for _ in range(count)]
    return list(dict.fromkeys(cuts[place % len(cuts)] for place in places))[:count]
