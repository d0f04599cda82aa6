"""Replaces a part of the input, and sees that no output moves which should not read that part."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from rfcli.analysis import CrossCheck, Witness
from rfcli.examine.crosscheck.rounding import Difference, Outcome
from rfcli.model.inputs import Input
from rfcli.model.isolation import borrowed
from rfcli.model.runner import ModelRaised, Outlet, run_untraced
from rfcli.model.subject import Subject
from rfcli.model.weights import wake
from rfcli.network import Clock

_LOUDER = 3
"""What replaces the input is louder than it, so that it also changes a maximum."""
Form = Callable[[Input, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Signal:
    """A tensor of the model, and what is claimed of it."""

    layer: int
    outlet: Outlet
    dim: int | None = None
    """Its time dimension."""
    clock: Clock | None = None
    ahead: int = 0
    """How far past its due sample an output may read."""
    inner: int = 1
    outer: int = 1
    """Along `dim`, each step has `inner` elements, and all the steps come `outer` times."""
    row_dim: int | None = None

    def steps(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives each element's position in time. It broadcasts to the tensor."""
        assert self.dim is not None
        size = tensor.shape[self.dim]
        steps = torch.arange(size) // self.inner % max(1, size // (self.inner * self.outer))
        return steps.reshape([size if dim == self.dim else 1 for dim in range(tensor.dim())]).to(tensor.device)


@dataclass(frozen=True)
class Trial:
    length: int
    scale: float = 1
    cuts: int = 1
    rows: int | None = None
    """If set, the batch has so many rows, and they are held against each other."""
    aimed: tuple[int, ...] = ()
    """Further cuts."""
    louder: float = _LOUDER


def cross_check(subject: Subject, signals: Sequence[Signal], trials: Sequence[Trial], chunk: int = 1) -> CrossCheck:
    """Looks for an output that reads past its due sample, or reads another row."""

    def search(probe: _Probe) -> Witness | None:
        for number, trial in enumerate(trials):
            if probe.start(subject.at(trial.length, trial.rows), trial.scale, number, trial.louder):
                # At another length only the sample that an output stands for counts.
                is_given = trial.length == subject.length
                found = probe.across_rows() if trial.rows else None
                if found := found or probe.along_time(trial, chunk, is_given):
                    return found
        return None

    return _searched(subject, signals, search)


def cross_check_windows(
    subject: Subject, signals: Sequence[Signal], windows: Sequence[Sequence[int | None]]
) -> CrossCheck:
    """Looks for an output that reads two places further apart than its window. `windows` is by signal and axis."""

    def search(probe: _Probe) -> Witness | None:
        if not probe.start(subject, 1, 0):
            return None
        each = ((index, axis, rf) for index, own in enumerate(windows) for axis, rf in enumerate(own))
        return next(filter(None, (probe.beyond_window(*claim) for claim in each)), None)

    return _searched(subject, signals, search)


def cross_check_segments(subject: Subject, signals: Sequence[Signal]) -> CrossCheck:
    """Looks for an output that moves when another segment of a packed input is replaced."""

    def search(probe: _Probe) -> Witness | None:
        started = (probe.start(subject, scale, seed) for seed, scale in enumerate((1, 100)))
        return next(filter(None, (probe.across_segments() for works in started if works)), None)

    return _searched(subject, signals, search)


def _searched(subject: Subject, signals: Sequence[Signal], search: Callable[["_Probe"], Witness | None]) -> CrossCheck:
    """Searches on plain noise, and again on another form of input if the model has no use for that."""
    if subject.is_weightless:
        return CrossCheck(0, obstacle="it has no weights to run with")
    has_flags = any(given.holds_flags for given in subject.inputs[1:])
    runs, witness, problem = 0, None, None
    with borrowed(subject.model):
        wake(subject.model)
        for form in [_as_drawn, *[_flags_off] * has_flags, _positive]:
            if witness and form is _positive:
                break
            probe = _Probe(signals, form)
            found = search(probe)
            runs += probe.runs
            # A mask of ones may mean that all is padding. Then the rows that it leaves empty read anything.
            if probe.responded and not found:
                return CrossCheck(runs)
            witness, problem = witness or found, problem or probe.problem
    return CrossCheck(runs, witness, None if witness else problem or "its output overflows on noise, or does not move")


def _as_drawn(given: Input, tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _flags_off(given: Input, tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor) if given.holds_flags else tensor


def _positive(given: Input, tensor: torch.Tensor) -> torch.Tensor:
    """Makes the input positive, for a model that takes a logarithm or a root of it."""
    return tensor.abs() if tensor.is_floating_point() and not given.is_fixed else tensor


class _Probe:
    def __init__(self, signals: Sequence[Signal], form: Form) -> None:
        self.signals, self.form = signals, form
        self.runs, self.responded = 0, False
        self.problem: str | None = None

    def start(self, subject: Subject, scale: float, seed: int, louder: float = _LOUDER) -> bool:
        """Runs the model on a new input. False if it refuses that."""
        self.subject, self.scale, self.seed = subject, scale, seed
        inputs = list(map(self.form, subject.inputs, subject.samples(2 * seed, scale)))
        others = map(self.form, subject.inputs, subject.samples(2 * seed + 1, scale * louder))
        self.others = list(map(unlike, subject.inputs, inputs, others))
        try:
            self.base = Outcome.of(self._run, inputs)
        except ModelRaised as error:
            self.problem = self.problem or error.message
            return False
        return True

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.runs += 1
        return run_untraced(self.subject, tensors, [signal.outlet for signal in self.signals], self.seed)

    def _with_replaced(self, name: str, span: slice) -> Difference:
        """Finds what changes when this span of an axis, or of the batch, is replaced in every input that has it."""
        tensors = [tensor.clone() for tensor in self.base.inputs]
        for given, tensor, other in zip(self.subject.inputs, tensors, self.others):
            if (dim := given.dim_of(name)) is not None and not given.is_fixed:
                tensor.movedim(dim, 0)[span] = other.movedim(dim, 0)[span]
        try:
            difference = Difference(self.base, Outcome.of(self._run, tensors))
        except ModelRaised:
            return Difference(self.base, self.base)
        self.responded = self.responded or difference.exists
        return difference

    def _witness(self, signal: Signal, output: int | None, sample: int | None, change: torch.Tensor) -> Witness:
        return Witness(signal.layer, output, sample, float(change.max()), self.subject.inputs[0].shape, self.scale)

    def along_time(self, trial: Trial, chunk: int, is_given: bool) -> Witness | None:
        timed, tight = {}, set[int]()
        for index, (signal, base) in enumerate(zip(self.signals, self.base.results)):
            if signal.clock and signal.dim is not None and signal.dim < base.dim():
                clock = signal.clock if is_given else Clock.steady(signal.clock.jump, signal.clock.eaten)
                steps = signal.steps(base)
                timed[index] = steps, (dues := _dues(clock, int(steps.max()) + 1, chunk))
                tight.update((dues + signal.ahead + 1).tolist())
        for cut in (*trial.aimed, *_chosen(sorted(tight.intersection(range(trial.length))), trial.cuts, self.seed)):
            difference = self._with_replaced("time", slice(cut, None))
            for index, (steps, dues) in timed.items():
                early = (dues + self.signals[index].ahead < cut).to(steps.device)[steps]
                if (change := difference.change(index, early)).any():
                    output = int(steps.expand(change.shape)[change > 0].min())
                    return self._furthest_input(index, output, steps == output, cut, change)
        return None

    def _furthest_input(self, index: int, output: int, where: torch.Tensor, cut: int, change: torch.Tensor) -> Witness:
        low, high, change = cut, self.subject.length, change * where
        while high - low > 1:
            middle = (low + high) // 2
            moved = self._with_replaced("time", slice(middle, None)).change(index, where)
            low, high, change = (middle, high, moved) if moved.any() else (low, middle, change)
        return self._witness(self.signals[index], output, low, change)

    def across_rows(self) -> Witness | None:
        rows = self.subject.rows or 1
        first, rest = (self._with_replaced("batch", span) for span in (slice(1), slice(1, None)))
        for index, (signal, base) in enumerate(zip(self.signals, self.base.results)):
            if signal.row_dim is None:
                continue
            if base.shape[signal.row_dim] == rows:
                shape = [rows if dim == signal.row_dim else 1 for dim in range(base.dim())]
                is_first = (torch.arange(rows, device=base.device) == 0).reshape(shape)
                change = first.change(index, ~is_first) + rest.change(index, is_first)
            else:  # The rows share their dimension with something else, so only one that reads both shows.
                change = _under_both(first, rest, index)
            if change.any():
                return self._witness(signal, None, None, change)
        return None

    def across_segments(self) -> Witness | None:
        ends = list(accumulate(self.subject.segments))
        for start, stop in zip([0, *ends], ends):
            difference = self._with_replaced("time", slice(start, stop))
            for index, (signal, base) in enumerate(zip(self.signals, self.base.results)):
                assert signal.clock is not None
                steps = signal.steps(base)
                dues = _dues(signal.clock, int(steps.max()) + 1, 1).clamp(max=ends[-1] - 1).to(steps.device)
                if (change := difference.change(index, ((dues < start) | (dues >= stop))[steps])).any():
                    return self._witness(signal, int(steps.expand(change.shape)[change > 0].min()), start, change)
        return None

    def beyond_window(self, index: int, axis: int, window: int | None) -> Witness | None:
        name, length = list(self.subject.inputs[0].axes.items())[axis]
        if window is None or 4 * window > length:  # Padding may bring the two ends of a short axis together.
            return None
        last, edge = (length - window) // 2, length // 8
        spans = slice(edge, last + 1), slice(last + window, length - edge)
        before, after = (self._with_replaced(name, span) for span in spans)
        change = _under_both(before, after, index)
        return replace(self._witness(self.signals[index], None, None, change), axis=axis) if change.any() else None


def _under_both(first: Difference, second: Difference, index: int) -> torch.Tensor:
    """Measures how far the elements move that both differences move."""
    change = first.change(index)
    return change.minimum(second.change(index, change > 0))


def _dues(clock: Clock, count: int, chunk: int) -> torch.Tensor:
    """Gives the sample at which each output is due. None can be due before the first sample."""
    outputs, period = torch.arange(count), len(clock.shortest)
    dues = torch.tensor(list(map(clock.due, range(period))))[outputs % period] + outputs // period * clock.advance
    return (dues // chunk * chunk + chunk - 1).clamp(min=0)


def unlike(given: Input, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Gives the other tensor, with each whole number that came out the same changed to a neighbour."""
    if given.is_fixed or tensor.is_floating_point() or tensor.is_complex():
        return other
    neighbours = (tensor.long() - 1).abs().clamp(max=(given.vocabulary or 2) - 1).to(tensor.dtype)
    return torch.where(other == tensor, neighbours, other)


def _chosen(cuts: list[int], count: int, seed: int) -> Iterator[int]:
    """Picks the middle, the borders, then any. Each trial starts further on in that order, to meet other phases."""
    if not cuts:
        return
    middle = len(cuts) // 2
    places = [middle + seed, 0, middle - 1 - seed, len(cuts) - 1]
    rng = random.Random(seed)
    places = places[2 * (seed % 2) :] + places[: 2 * (seed % 2)] + [rng.randrange(len(cuts)) for _ in range(count)]
    yield from list(dict.fromkeys(cuts[place % len(cuts)] for place in places))[:count]
