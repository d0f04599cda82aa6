"""Chooses the tensors that a question is about, and finds the own position of each of their elements."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

import numpy as np

from rfcli.analysis.positions import grid_positions, steps_along
from rfcli.analysis.questions import Question
from rfcli.gate.baseline import Baseline
from rfcli.gate.hook_points import hook_point_of
from rfcli.gate.trace_witness import length_fn_at
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint, Returned
from rfcli.network import LengthFunction
from rfcli.probe.growth import Shape
from rfcli.probe.paths import Path
from rfcli.probe.searches import Signal

Reading = tuple[tuple[int, ...], Signal]
"""One way to read a tensor: the dimensions that hold its positions, and the signal that says how."""


class JudgedTensors:
    """The outputs, or the layer that was asked for. For a classifier, what its head reads takes the head's place."""

    def __init__(self, baseline: Baseline, by_signal: Iterable[Baseline]) -> None:
        self._baseline = baseline
        self._inner: dict[HookPoint, str] = {}
        self.unwatched: list[str] = []
        """The reported layers whose tensors cannot be had from the running model."""
        heads, bodies = set[HookPoint](), set[HookPoint]()
        for traced in (baseline, *(other for other in by_signal if other is not baseline)):
            network, reported = traced.trace.network, {end.layer for end in traced.analysis.reported}
            for (hook_point, _), output in zip(traced.trace.returned, network.outputs):
                (bodies if output.layer in reported else heads).add(hook_point)
            for layer in reported - {output.layer for output in network.outputs if baseline.layer is None}:
                if placed := hook_point_of(traced.trace, layer):
                    self._inner[placed[0]] = f"the output of {network.title_of(layer)}"
                else:
                    self.unwatched.append(network.title_of(layer))
        self._heads = heads - bodies
        self._by_growth: dict[object, Signal | None] = {}

    def of(self, question: Question, loaded_model: LoadedModel, path: Path) -> dict[HookPoint, str]:
        """Returns the tensors that the question is about in this run, with their names."""
        if self._baseline.layer is not None:
            return self._inner
        outputs: dict[HookPoint, str] = {Returned(name): self._title(name, path) for name in path.shapes}
        if not question.needs_own_position:
            return outputs
        # A dense layer may give one value for each position again, flattened.
        count = prod(loaded_model.inputs[0].axes.values())
        flat = {Returned(name) for name, shape in path.shapes.items() if question.is_on_grid and count in shape}
        return {point: name for point, name in outputs.items() if point not in self._heads - flat} | self._inner

    @staticmethod
    def _title(name: str, path: Path) -> str:
        return "the output" if len(path.shapes) == 1 else name

    def readings(
        self, question: Question, loaded_model: LoadedModel, hook_point: HookPoint, shape: Shape
    ) -> list[Reading]:
        """Lists the ways in which the tensor's elements may stand for positions, the likeliest first."""
        signal, first = Signal(self._baseline.analysis.reported[0].layer, hook_point), loaded_model.inputs[0]
        grid = tuple(first.axes.values()) if question.is_on_grid else (loaded_model.length,)
        if not question.needs_own_position or prod(grid) == 1:
            return [((), replace(signal, positions=np.zeros((1,) * len(shape), int)))]
        timed = self._timed(signal, loaded_model, shape) if len(grid) == 1 and loaded_model.length else None
        # At a single length, nothing tells upsampled steps from several values for each step, as MADE gives them.
        has_one_length = self._baseline.growth is not None and self._baseline.growth.other_length is None
        if timed and not (has_one_length and shape[timed.dim or 0] % grid[0] == 0):
            return [((timed.dim or 0,), timed)]
        is_cropped = self._keeps_the_rate(hook_point)
        own_dims = tuple(first.axis_dims) if question.is_on_grid else (first.layout.index("T"),)
        apart = (
            (dims, grid_positions(shape, dims, grid, is_cropped=is_cropped))
            for dims in combinations(range(len(shape)), len(grid))
            if _is_alike([shape[dim] for dim in dims], grid, is_cropped) and len(grid) > 1
        )
        found = [*((dims, own) for dims, own in apart if own is not None), *_flattened(shape, prod(grid))]
        found.sort(key=lambda reading: reading[0] != own_dims)
        if len(grid) == 1 and loaded_model.length:  # As steps in time, so that those of the padding are not judged.
            return [(dims, _as_steps(signal, dims[0], own, shape)) for dims, own in found]
        return [(dims, replace(signal, positions=own)) for dims, own in found]

    def _keeps_the_rate(self, hook_point: HookPoint) -> bool:
        """Whether the layer list gives the tensor a jump of 1, so that it is smaller only where it is cropped."""
        layers = [layer for layer, signal in self._baseline.signals.items() if signal.hook_point == hook_point]
        return any(all(field.jump == 1 for field in self._baseline.analysis.fields[layer]) for layer in layers)

    def _timed(self, signal: Signal, loaded_model: LoadedModel, shape: Shape) -> Signal | None:
        """Returns the signal with its steps in time, as the first trace or else the running model shows them."""
        baseline, rows = self._baseline, loaded_model.rows
        known = (known for known in baseline.signals.values() if known.hook_point == signal.hook_point)
        timed = next((known for known in known if known.has_steps), None)
        if not (timed and _fits(timed, shape, loaded_model.length)):
            form = signal.hook_point, len(shape), loaded_model.scenario.training, rows
            if form not in self._by_growth:
                self._by_growth[form] = self._by_its_growth(signal, loaded_model)
            timed = self._by_growth[form]
        if timed is None or timed.length_fn is None:
            return None
        return replace(timed, length_fn=length_fn_at(loaded_model, baseline, timed.length_fn), ahead=0)

    def _by_its_growth(self, signal: Signal, loaded_model: LoadedModel) -> Signal | None:
        hop, rows = self._baseline.growth.hop if self._baseline.growth else 1, loaded_model.rows or 1
        growth = self._baseline.runs.growth(loaded_model, [signal.hook_point], loaded_model.length, hop)
        dims = growth.growing_dims(signal.hook_point)
        if not dims or (rows > 1 and dims[0] == growth.row_dim(signal.hook_point, rows)):
            return None
        return replace(signal, dim=dims[0], length_fn=growth.length_fn(signal.hook_point, dims[0], 1, None))


def _fits(signal: Signal, shape: Shape, length: int) -> bool:
    """Whether the tensor has about as many steps as the signal says. It has not if the rows are folded into them."""
    if signal.dim is None or signal.length_fn is None or signal.dim >= len(shape):
        return False
    steps, rest = divmod(shape[signal.dim], signal.inner * signal.outer)
    hop = len(signal.length_fn.shortest)
    return not rest and abs(steps - signal.length_fn.length(length)) <= (hop if signal.length_fn.advance > 1 else 0)


def _is_alike(sizes: Sequence[int], grid: Sequence[int], is_cropped: bool) -> bool:
    """Whether these sizes are the grid's, enlarged by one factor, or cropped by one margin."""
    factors = {size / length for size, length in zip(sizes, grid)}
    return (len(factors) == 1 and min(factors) >= 1) or (is_cropped and max(factors) <= 1 and min(sizes) > 1)


def _flattened(shape: Shape, count: int) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yields each dimension that may hold all the positions, with or without rows or channels folded into it."""
    for dim, size in enumerate(shape):
        folded, rest = divmod(size, count)
        for inner, outer in dict.fromkeys([(folded, 1), (1, folded)]) if folded and not rest else ():
            yield (dim,), steps_along(shape, dim, inner, outer)


def _as_steps(signal: Signal, dim: int, own: np.ndarray, shape: Shape) -> Signal:
    count, line = int(own.max()) + 1, own.ravel()
    inner = int((line != 0).argmax()) or 1
    return replace(signal, dim=dim, length_fn=LengthFunction(), inner=inner, outer=shape[dim] // (count * inner))
