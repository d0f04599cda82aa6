"""Lines a streamed result up with the offline one, and tells a difference from rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from math import ceil, floor

import torch

from rfcli.analysis import Mismatch, StreamRun
from rfcli.errors import RfcliError
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.outputs import named_tensors
from rfcli.probe.perturbation import jittered
from rfcli.probe.rounding import most_rounding, precision_of
from rfcli.stream.feeder import Feeder, ModuleOutputs, Streamed, run_whole

_WINDOW = 96
_FEATURES = 8
"""The delay is searched on `_WINDOW` steps, projected to `_FEATURES` numbers each. All steps are then compared."""
_CLEARLY_BETTER = 0.5
"""A delay other than the planned one must halve the misfit, or a wrong stream could match by chance."""
_EXACT = 1e-9
"""A misfit below this share of the result's own variation ends the search for a delay."""
_MOST_NOISE = 1e-4
"""If a second run moves by more than this share of the response, that is no rounding: the stream does not repeat."""
_SINGLE = torch.finfo(torch.float32).eps
_ULPS = 8
"""The constant shift, in float32 ulps, that folding a norm into weights can cause."""


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a complex tensor as pairs of real numbers, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def by_step(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Returns the tensor as a float64 matrix with one row for each step along `dim`."""
    return as_real(tensor).movedim(dim, 0).unsqueeze(-1).flatten(1).double().cpu()


def pieces_like(whole: torch.Tensor, dim: int, parts: Sequence[torch.Tensor | None]) -> list[torch.Tensor] | None:
    """Returns each chunk's result as a `by_step` matrix; None if one is not shaped like a slice of `whole`."""
    rest, pieces = whole.shape[:dim] + whole.shape[dim + 1 :], []
    for part in parts:
        if part is None or not part.numel():
            part = whole.narrow(dim, 0, 0)
        part = part.unsqueeze(dim) if part.shape == rest else part
        if part.shape[:dim] + part.shape[dim + 1 :] != rest or part.is_complex() != whole.is_complex():
            return None
        pieces.append(by_step(part, dim))
    return pieces


@dataclass(frozen=True)
class Reference:
    """An offline result, with one row for each step, and the figures that bound its rounding error."""

    steps: torch.Tensor
    response: float
    """The largest change of the result on another input signal."""
    noise: float
    """The largest change of the result when only the last digits of the signal change."""
    precision: float

    @property
    def scale(self) -> float:
        return float(self.steps.nan_to_num(0, 0, 0).abs().max())

    def differing(self, errors: torch.Tensor, noise: float = 0) -> torch.Tensor:
        """Returns, for each step, whether its errors exceed rounding."""
        bound = most_rounding(max(noise, self.noise), self.response, self.precision * self.scale)
        # Weights that were folded in single precision shift each feature by a constant.
        shift = (
            errors.nanmedian(0).values.nan_to_num().clamp(*(sign * _ULPS * _SINGLE * self.scale for sign in (-1, 1)))
        )
        return ~((errors.abs() <= bound) | ((errors - shift).abs() <= bound)).all(1)


def errors_at(offline: torch.Tensor, streamed: torch.Tensor, delay: int) -> torch.Tensor:
    """Returns streamed minus offline, for each offline step. Steps that a negative delay leaves out count as equal."""
    streamed = torch.cat([offline[: max(0, -delay)], streamed[max(0, delay) :]])[: len(offline)]
    offline = offline[: len(streamed)]
    return torch.where((streamed == offline) | (streamed.isnan() & offline.isnan()), 0, streamed - offline)


def delay_between(offline: torch.Tensor, streamed: torch.Tensor, furthest: int, likely: Sequence[int]) -> int:
    """Finds by how many steps the streamed result lags. Prefers 0 or a `likely` delay unless one fits far better."""
    furthest = min(furthest, len(streamed) // 2)
    stop = min(len(offline), len(streamed) - furthest)
    start = max(stop // 2, stop - _WINDOW)
    if start >= stop:
        return 0
    mix = torch.randn(offline.shape[1], _FEATURES, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    least = -min(furthest, start)
    window = offline[start:stop].nan_to_num(0, 0, 0) @ mix
    others = streamed[start + least : stop + furthest].nan_to_num(0, 0, 0) @ mix

    def misfit(delay: int) -> float:
        return float((others[delay - least :][: len(window)] - window).abs().mean())

    usual = min((delay for delay in (0, *likely) if least <= delay <= furthest), key=misfit)
    if misfit(usual) < _EXACT * float((window - window.mean(0)).abs().mean()):
        return usual
    best = min(range(least, furthest + 1), key=misfit)
    return best if misfit(best) < _CLEARLY_BETTER * misfit(usual) else usual


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Returns the largest finite difference between two `by_step` matrices."""
    return float(torch.cat([errors_at(first, second, 0).nan_to_num(0, 0, 0).abs().flatten(), torch.zeros(1)]).max())


@dataclass(frozen=True)
class ComparedOutput:
    """One of the offline model's results that runs along time, and what the plan says of it."""

    name: str
    dim: int
    jump: Fraction
    delay: int = 0
    warm_up: int = 0
    """The number of outputs at the start that may differ."""


@dataclass(frozen=True)
class Comparison:
    """The offline model's results on a test signal, against which streamed runs are compared."""

    loaded_model: LoadedModel
    """The offline model, at the signal's length."""
    outputs: Sequence[ComparedOutput]
    signal: Sequence[torch.Tensor]
    other_signal: Sequence[torch.Tensor]
    fed: int
    """The number of samples that the stream gets. The rest is held back, since the offline model pads after it."""
    slack: int
    """The most samples by which the stream may be late."""
    prefixes: tuple[str, str]
    peak: int
    """The position of the signal's largest sample."""
    is_wide: bool
    """Whether the models run in double precision."""
    like: "Comparison | None" = None
    """The same comparison at another batch size. Its responses save a run of the offline model."""

    @cached_property
    def _jittered(self) -> list[torch.Tensor]:
        return jittered(self.signal)

    def _offline(self, signal: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = named_tensors(run_whole(self.loaded_model, signal))
        return [results[output.name] for output in self.outputs]

    @cached_property
    def _wholes(self) -> list[torch.Tensor]:
        return self._offline(self.signal)

    def _changes_on(self, signal: Sequence[torch.Tensor]) -> list[float]:
        """Measures how far each offline result moves on another signal."""
        each = zip(self._wholes, self._offline(signal), self.outputs)
        return [distance(by_step(whole, output.dim), by_step(other, output.dim)) for whole, other, output in each]

    @cached_property
    def _noises(self) -> list[float]:
        return self._changes_on(self._jittered)

    @cached_property
    def references(self) -> list[Reference]:
        """The offline results. Their noise takes another run, so it is measured only if a stream is off without it."""
        responses = [own.response for own in self.like.references] if self.like else self._changes_on(self.other_signal)
        return [
            Reference(by_step(whole, output.dim), response, 0, precision_of(whole))
            for whole, output, response in zip(self._wholes, self.outputs, responses)
        ]

    def run(
        self, feeder: Feeder, way: StreamRun, spans: Sequence[range], warm_ups: Sequence[int] | None = None
    ) -> StreamRun:
        """Streams these spans of the signal, and compares every output with the offline one.

        `warm_ups` takes the place of the plan's: for each output, the number of steps at the start that may differ.
        """
        streamed = feeder.run(self.signal, spans)
        run = replace(way, chunks=len(streamed.spans))
        if streamed.raised and not streamed.results:
            return replace(run, refusal=streamed.raised)
        if streamed.raised:
            problem, chunk = f"it raises {streamed.raised}", len(streamed.results)
            return replace(run, mismatch=Mismatch(chunk, spans[chunk], 0, 0, 0, problem=problem, raises=True))
        warm_ups = warm_ups or [output.warm_up for output in self.outputs]
        per_output = [self._compared_output(feeder, streamed, index, run, most) for index, most in enumerate(warm_ups)]
        return next((result for result in per_output if result.mismatch), None) or replace(
            per_output[0],
            difference=max(result.difference for result in per_output),
            behind=max(result.behind for result in per_output),
            warm_ups=tuple(result.warm_up for result in per_output),
        )

    def _pieces(self, streamed: Streamed, index: int, run: StreamRun) -> list[torch.Tensor]:
        """Picks one output from each chunk's result: by its name, or else by its position."""
        output, whole = self.outputs[index], self._wholes[index]
        parts = [result.get(output.name, next(iter([*result.values()][index:]), None)) for result in streamed.results]
        if (pieces := pieces_like(whole, output.dim, parts)) is None:
            shape = next(
                list(part.shape)
                for part in parts
                if part is not None and pieces_like(whole, output.dim, [part]) is None
            )
            problem = f"the streaming model returns the shape {shape}, which is no piece of {list(whole.shape)}"
            raise RfcliError(f"{self.loaded_model.name}: {problem} along dimension {output.dim}")
        if run.prompt and pieces[1:] and len(pieces[0]) == len(pieces[1]) > 0:
            # A decoder may return only the last output of a prompt. The others then count as equal.
            left_out = max(0, floor(run.prompt / output.jump) - len(pieces[0]))
            pieces[0] = torch.cat([self.references[index].steps[:left_out], pieces[0]])
        return pieces

    def _compared_output(
        self, feeder: Feeder, streamed: Streamed, index: int, run: StreamRun, most_warm_up: int
    ) -> StreamRun:
        output, reference, pieces = self.outputs[index], self.references[index], self._pieces(streamed, index, run)
        joined, rate = torch.cat(pieces), Fraction(len(reference.steps), self.loaded_model.length)
        furthest = ceil((self.slack + max(run.sizes)) * rate)
        delay = delay_between(reference.steps, joined, furthest, [output.delay])
        errors = errors_at(reference.steps, joined, delay)
        wrong = reference.differing(errors) if len(errors) else torch.zeros(0, dtype=torch.bool)
        if wrong.any():
            reference = replace(reference, noise=self._noises[index])
            wrong = reference.differing(errors)
        if wrong[most_warm_up:].any():
            again = feeder.run(self._jittered, streamed.spans)
            noise = 0 if again.raised else distance(joined, torch.cat(self._pieces(again, index, run)))
            wrong = reference.differing(errors, min(noise, _MOST_NOISE * reference.response))
        wrong_steps, due = wrong.nonzero().flatten().tolist(), int(streamed.spans[-1].stop * rate)
        warm_up = wrong_steps[-1] + 1 if wrong_steps else 0
        problem = None
        if abs(len(joined) - due) > furthest or len(errors) <= most_warm_up:
            problem = f"it gives {len(joined)} outputs where the offline model gives about {due}"
        elif warm_up <= most_warm_up:
            rest = errors[warm_up:].abs().max()
            given = (max(0, count - delay) for count in accumulate(map(len, pieces)))
            behind = max(span.stop - floor(count * output.jump) for span, count in zip(streamed.spans, given))
            return replace(run, delay=delay, warm_up=warm_up, difference=float(rest), behind=max(0, behind))
        first = wrong_steps[0] if wrong_steps else 0
        ends = list(accumulate(map(len, pieces)))
        chunk = next((n for n, end in enumerate(ends) if first + delay < end), 0)
        size = float(errors.nan_to_num(torch.inf, torch.inf, torch.inf).abs().max()) if wrong_steps else 0
        dies_out = warm_up if 0 < 2 * warm_up < len(errors) else None
        mismatch = Mismatch(chunk, streamed.spans[chunk], first, size, reference.scale, dies_out, problem=problem)
        return replace(run, delay=delay, mismatch=mismatch)

    def with_first_module(self, feeder: Feeder, run: StreamRun, spans: Sequence[range]) -> StreamRun:
        """Returns a failed run with the modules that agree, and the first that does not."""
        assert run.mismatch is not None
        module, agreeing = self._first_module(feeder, spans)
        return replace(run, mismatch=replace(run.mismatch, module=module, agreeing=agreeing))

    def _first_module(self, feeder: Feeder, spans: Sequence[range]) -> tuple[str | None, tuple[str, ...]]:
        """Finds the first module whose output differs after the warm-up, and those before it that agree."""
        wholes: list[ModuleOutputs] = [{}, {}, {}]
        for signal, modules in zip((self.signal, self.other_signal, self._jittered), wholes):
            run_whole(self.loaded_model, signal, modules)
        streamed_modules, agreeing = feeder.run(self.signal, spans, watch=True).modules, list[str]()
        share = max(output.warm_up / len(whole.steps) for output, whole in zip(self.outputs, self.references))
        for (name, call), (whole, *_) in wholes[0].items():
            parts = streamed_modules.get((self.prefixes[1] + name.removeprefix(self.prefixes[0]), call), [])
            others = [outputs[name, call][0] for outputs in wholes if (name, call) in outputs]
            if len(parts) < len(spans) or len(others) < len(wholes) or parts[-1].dim() != whole.dim():
                continue
            dim = next((dim for dim in range(whole.dim()) if parts[-1].shape[dim] != whole.shape[dim]), None)
            if dim is None or (pieces := pieces_like(whole, dim, parts)) is None:
                continue
            reference, joined = _reference(others, dim), torch.cat(pieces)
            rate = Fraction(len(reference.steps), self.loaded_model.length)
            furthest = ceil((self.slack + max(map(len, spans))) * rate)
            if abs(len(joined) - spans[-1].stop * rate) > furthest:
                continue  # It returns its cache with each chunk, as a padding module does.
            errors = errors_at(reference.steps, joined, delay_between(reference.steps, joined, furthest, []))
            if reference.differing(errors)[ceil(share * len(reference.steps)) :].any():
                return name, tuple(agreeing)
            agreeing.append(name)
        return None, tuple(agreeing)


def _reference(wholes: Sequence[torch.Tensor], dim: int) -> Reference:
    """Builds a reference from the results on the signal, on another signal, and on the jittered signal."""
    steps, other, jittered = (by_step(whole, dim) for whole in wholes)
    return Reference(steps, distance(steps, other), distance(steps, jittered), precision_of(wholes[0]))
