"""Holds a generated stream against the offline model: on a ladder of lengths, in uneven chunks, and step by step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, pairwise, takewhile

import torch
from torch import Tensor

from rfcli.errors import ModelRaised, RfcliError
from rfcli.model.chunks import fed_in_chunks, spans_of
from rfcli.model.operators import without_autograd
from rfcli.network import ceil_div
from rfcli.probe.perturbation import jittered
from rfcli.probe.rounding import most_rounding, precision_of
from rfcli.stream.comparison import by_step, distance, errors_at
from rfcli.stream.live.engine import Engine

_FEWEST_HOPS = 24
_LOUD = 30
_SLACK = 10
"""Two ways to add up the same terms differ more than the rounding of the input shows, by up to this factor."""
_MOST_JITTER = 1e-3
"""Of the response. Beyond that, the last digits have tipped a choice, which says nothing about rounding."""
StepFunction = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Difference:
    length: int
    output: str
    text: str
    """Completes the sentence "Its stream ..."."""


class Validation:
    """Call its methods only inside `isolation`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._generated, self._offline = engine, engine.generated, engine.offline
        self._outputs = engine.generated.graph.outputs

    @cached_property
    def length(self) -> int:
        """A length at which every cache has been filled and used, after the delay and the warm-up."""
        generated, timing = self._generated, self._engine.step.timing
        waits = (timing.warm_up.get(node, 0) - timing.made[node] for node in self._outputs.values())
        wait = max(ceil_div(steps, node.type.time.rate) for steps, node in zip(waits, self._outputs.values()))
        deepest = max(ceil_div(timing.kept[node], node.type.time.rate) for node in generated.graph.stored)
        periods = max(wait, deepest) + deepest // 4 + _FEWEST_HOPS
        length = generated.like_a_record(max(periods * self._offline.period, generated.recorded, 4 * generated.hop))
        return min(length, generated.max_length or length)

    @cached_property
    def _signal(self) -> list[Tensor]:
        return self._offline.noise(self.length)

    @cached_property
    def _expected(self) -> dict[str, Tensor]:
        return self._offline.results(self._signal)

    @cached_property
    def _bounds(self) -> dict[str, float]:
        """The largest difference in each output that counts as rounding."""
        others = [self._offline.noise(self.length, seed=1), jittered(self._signal)]
        results, bounds = [self._expected, *map(self._offline.results, others)], {}
        for name, node in self._outputs.items():
            steps, other, jitter = (by_step(result[name], node.type.time.dim) for result in results)
            ulp = precision_of(self._expected[name]) * float(steps.nan_to_num(0, 0, 0).abs().max())
            response = distance(steps, other)
            bounds[name] = most_rounding(min(distance(steps, jitter), _MOST_JITTER * response), _SLACK * response, ulp)
        return bounds

    def _mismatch(self, got: Sequence[Tensor], expected: Sequence[Tensor], length: int, how: str) -> Difference | None:
        for (name, node), streamed, offline in zip(self._outputs.items(), got, expected):
            if streamed.shape != offline.shape:
                return Difference(
                    length, name, f"gives the shape {list(streamed.shape)} for {list(offline.shape)} {how}"
                )
            errors = errors_at(by_step(offline, node.type.time.dim), by_step(streamed, node.type.time.dim), 0).abs()
            if len(wrong := (~(errors <= self._bounds[name]).all(1)).nonzero()):
                size = float(errors.nan_to_num(torch.inf).max())
                return Difference(length, name, f"is off by {size:.2g} {how}, from output {int(wrong[0])} on")
        return None

    def _pushed(
        self, signal: Sequence[Tensor], borders: Sequence[int], expected: dict[str, Tensor], how: str
    ) -> Difference | None:
        engine, nodes, length = self._engine, self._outputs.values(), borders[-1]
        engine.reset()
        with without_autograd():
            pieces = [engine.push(engine.cut(signal, start, stop), stop - start) for start, stop in pairwise(borders)]
        has_ended = True
        try:
            with torch.no_grad():
                pieces.append(engine.flush())
        except RfcliError as error:
            if length == self._generated.like_a_record(length):
                return Difference(length, next(iter(self._outputs)), f"fails {how}: {error}")
            has_ended = False  # Its user would get this error too, and no wrong number.
        got, wanted = [node.type.joined(parts) for node, parts in zip(nodes, zip(*pieces))], [*expected.values()]
        if not has_ended:
            counts = (min(map(node.type.steps_in, pair)) for node, *pair in zip(nodes, got, wanted))
            wanted = [node.type.cut(whole, 0, count) for node, whole, count in zip(nodes, wanted, counts)]
        return self._mismatch(got, wanted, length, how)

    def at_length(self, length: int) -> Difference | None:
        """Pushes a signal at once. A length that the model refuses shows nothing."""
        signal = self._offline.noise(length)
        try:
            expected = self._offline.results(signal)
        except ModelRaised:
            return None
        return self._pushed(signal, [0, length], expected, f"on an input of {length:,}")

    def in_uneven_chunks(self) -> Difference | None:
        hop, longer = self._generated.hop, max(3, self.length // self._generated.hop // 16)
        sizes = cycle([hop, hop, 1, hop - 1, hop, 2 * hop, longer * hop + 1, 0, 2 * hop - 1])
        borders = takewhile(lambda border: border < self.length, accumulate(sizes, initial=0))
        return self._pushed(self._signal, [*borders, self.length], self._expected, "in uneven chunks")

    def step_by_step(self, step: StepFunction, how: str) -> Difference | None:
        timing, got, expected = self._engine.step.timing, [], []
        for (name, node), steps in zip(self._outputs.items(), self._stepped(step, self._signal)):
            delay, warm_up = -timing.made[node], timing.warm_up.get(node, 0)
            stop = max(0, min(node.type.steps_in(steps) - delay, node.type.steps_in(self._expected[name])))
            got.append(node.type.cut(steps, delay + min(warm_up, stop), delay + stop))
            expected.append(node.type.cut(self._expected[name], min(warm_up, stop), stop))
        return self._mismatch(got, expected, self.length, how)

    def overflows(self, step: StepFunction) -> Difference | None:
        """Looks for NaN or infinity that the eager step lacks, on a loud signal with silence before and within it.

        Another runtime may approximate a function well on noise, and not at its extremes.
        """
        signal = [tensor.clone() for tensor in self._signal]
        for tensor, dim in zip(signal, self._offline.time_dims):
            if dim is not None and precision_of(tensor):
                for quiet in tensor.mul_(_LOUD).tensor_split(4, dim)[::2]:
                    quiet.zero_()
        pairs = zip(self._outputs, self._stepped(step, signal), self._stepped(self._engine.step.function, signal))
        name = next((name for name, got, eager in pairs if (eager.isfinite() & ~got.isfinite()).any()), None)
        return Difference(self.length, name, "gives NaN or infinity on silence or a loud signal") if name else None

    def _stepped(self, step: StepFunction, signal: Sequence[Tensor]) -> list[Tensor]:
        count = len(self._outputs)

        def called(chunks: list[Tensor], state: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
            results = step(*chunks, *state)
            return results[:count], list(results[count:])

        spans, state = spans_of([self._generated.hop], self.length, 0), self._engine.step.initial_state()
        with without_autograd():
            pieces = list(fed_in_chunks(called, state, signal, self._offline.time_dims, spans))
        return [node.type.joined(parts) for node, parts in zip(self._outputs.values(), zip(*pieces))]
