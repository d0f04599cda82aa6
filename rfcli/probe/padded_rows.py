"""Compares each padded row of a batch with what that row gives alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.padding import at_the_rate_of, in_layout_of, real_steps
from rfcli.model.runner import Around, HookPoint, run_untraced
from rfcli.network import TIME
from rfcli.network.taint import NONE, Numbers
from rfcli.probe.first_difference import Culprit, Region, first_difference
from rfcli.probe.perturbation import Noise, jittered
from rfcli.probe.rounding import Difference, Outcome, most_rounding, precision_of
from rfcli.probe.training import without_random_masks
from rfcli.scenario import Padding


@dataclass(frozen=True)
class Deviation:
    """An output that differs at the real steps of a padded row."""

    hook_point: HookPoint
    change: float
    real: int
    """The number of real steps in that row."""
    culprit: Culprit | None


class PaddedCall:
    """One call with padded rows, and the same rows alone."""

    def __init__(
        self, loaded_model: LoadedModel, hook_points: Sequence[HookPoint], around: Around, noise: Noise
    ) -> None:
        @contextmanager
        def around_training() -> Iterator[None]:
            with around(), without_random_masks():
                yield

        self._loaded_model, self._hook_points = loaded_model, hook_points
        self._around = around_training if loaded_model.scenario.training else around
        tensors, self._others = noise.drawn(loaded_model)
        self._real = real_steps(loaded_model.inputs, tensors, loaded_model.scenario)
        self._is_left = loaded_model.scenario.padding is Padding.LEFT
        self.runs = 0
        self.compared: set[HookPoint] = set()
        """The outputs that have had finite values to compare."""
        self._with_noise = list(map(self._counting_real_steps, loaded_model.inputs, tensors))
        self._with_zeros = [
            tensor * self._real_in(given).to(tensor.device) if has_open_padding(loaded_model, given) else tensor
            for given, tensor in zip(loaded_model.inputs, self._with_noise)
        ]
        self._rows = [row for row, real in enumerate(self._real) if not real.all()]
        self._batch = Outcome.of(lambda tensors: self._run(loaded_model, tensors), self._with_zeros)
        self._alone = {row: self._run(*self._row(self._with_zeros, row)) for row in self._rows}

    @property
    def has_padding(self) -> bool:
        return bool(self._rows)

    @property
    def is_finite(self) -> bool:
        """Whether the rows alone give any finite values to compare."""
        return all(result.isfinite().any() for results in self._alone.values() for result in results if result.numel())

    def deviation(self) -> Deviation | None:
        """Looks for a real step that differs from the row alone, while the padding holds zeros."""
        for row, index, region in self._regions():
            alone, padded = self._alone[row][index], self._batch.results[index][region]
            finite = alone.isfinite()
            self.compared |= {self._hook_points[index]} if finite.any() or not alone.numel() else set()
            change = _largest(_distance(padded.reshape(alone.shape), alone).nan_to_num(torch.inf)[finite])
            if change and change > self._rounding(row, index):
                return self._deviation(self._with_zeros, row, index, change)
        return None

    def read_padding(self) -> Deviation | None:
        """Looks for a real step that moves when the padding holds noise in place of zeros."""
        difference = Difference(self._batch, Outcome.of(self._batch.run, self._with_noise))
        for row, index, region in self._regions():
            where = torch.zeros_like(self._batch.results[index], dtype=torch.bool)
            where[region] = True
            if change := _largest(difference.change(index, where)):
                return self._deviation(self._with_noise, row, index, change)
        return None

    def regions(self, hook_point: HookPoint) -> Iterator[tuple[int, Region]]:
        """Yields each padded row, with the part of this tensor that belongs to its real steps."""
        return ((row, region) for row, index, region in self._regions() if self._hook_points[index] == hook_point)

    def with_constant_masks(self) -> LoadedModel:
        """Returns the model with this call's masks and lengths as constants, so that a trace can rely on them."""
        inputs = (
            replace(given, example=tensor, is_given_mask=True, is_length=False, counts_steps=False, real_flag=None)
            if given.is_length or given.counts_steps or given.real_flag is not None
            else given
            for given, tensor in zip(self._loaded_model.inputs, self._with_zeros)
        )
        scenario = replace(self._loaded_model.scenario, padding=Padding.NONE)
        return replace(self._loaded_model, inputs=tuple(inputs), scenario=scenario)

    def padding_of(self, given: Input) -> Numbers:
        """Returns a position for each element of an input that is padding."""
        is_real = self._real_in(given).numpy()
        return np.where(is_real, NONE, np.arange(is_real.size).reshape(is_real.shape))

    def _run(self, loaded_model: LoadedModel, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.runs += 1
        return run_untraced(loaded_model, tensors, self._hook_points, self._around)

    def _real_in(self, given: Input) -> torch.Tensor:
        return in_layout_of(at_the_rate_of(given, self._real), given)

    def _counting_real_steps(self, given: Input, tensor: torch.Tensor) -> torch.Tensor:
        """Makes `position_ids` count from each row's first real step, as generation does."""
        if not (given.counts_steps and self._is_left):
            return tensor
        steps = self._real_in(given).cumsum(given.layout.index("T")) - 1
        return steps.clamp(min=0).expand(given.shape).to(tensor, copy=True)

    def _row(self, tensors: Sequence[torch.Tensor], row: int) -> tuple[LoadedModel, list[torch.Tensor]]:
        """Returns the call for one row without its padding."""
        alone = self._loaded_model.at(int(self._real[row].sum()), 1)
        parts = []
        for given, tensor in zip(self._loaded_model.inputs, tensors):
            real = at_the_rate_of(given, self._real)[row].nonzero()[:, 0].to(tensor.device)
            for dim, letter in enumerate(given.layout):
                if letter == "T":
                    tensor = tensor.index_select(dim, real)
                elif letter == "N" and tensor.shape[dim] > 1:
                    tensor = tensor.narrow(dim, row, 1)
            parts.append(tensor.clone())
        return alone, parts

    def _regions(self) -> Iterator[tuple[int, int, Region]]:
        for row in self._rows:
            for index, (padded, alone) in enumerate(zip(self._batch.results, self._alone[row])):
                if (region := self._region(padded.shape, alone.shape, row)) is not None:
                    yield row, index, region

    def _region(self, padded: Sequence[int], alone: Sequence[int], row: int) -> Region | None:
        """Returns the part of a batch's tensor that stands for a row's own; None if the shapes do not show that."""
        rows, usual = len(self._real), self._loaded_model.inputs[0].dim_of("batch")
        candidates = sorted((dim for dim, size in enumerate(padded) if size == rows), key=lambda dim: dim != usual)
        if len(alone) == len(padded) - 1 and candidates:  # `squeeze()` has dropped the single row.
            alone = [*alone[: candidates[0]], 1, *alone[candidates[0] :]]
        if len(alone) != len(padded) or any(size > most for size, most in zip(alone, padded)):
            return None
        row_dim = next((dim for dim in candidates if alone[dim] == 1), None)
        if rows > 1 and row_dim is None:
            return None
        return tuple(
            slice(row, row + 1) if dim == row_dim else slice(most - size, most) if self._is_left else slice(size)
            for dim, (size, most) in enumerate(zip(alone, padded))
        )

    def _rounding(self, row: int, index: int) -> float:
        """Bounds how far this output may differ by rounding, since other shapes sum in another order."""
        alone, tensors = self._row(self._with_zeros, row)
        result = self._alone[row][index]
        if not precision_of(result):
            return 0
        jitter, response = (
            _largest(_distance(self._run(alone, changed)[index], result).nan_to_num(0, 0, 0))
            for changed in (jittered(tensors), self._row(self._others, row)[1])
        )
        return most_rounding(jitter, response, precision_of(result) * _largest(result.abs().nan_to_num(0, 0, 0)))

    def _deviation(self, tensors: Sequence[torch.Tensor], row: int, index: int, change: float) -> Deviation:
        culprit = first_difference(
            self._row(tensors, row),
            (self._loaded_model, tensors),
            self._hook_points[index],
            lambda padded, alone: self._region(padded, alone, row),
            self._around,
        )
        return Deviation(self._hook_points[index], change, int(self._real[row].sum()), culprit)


def has_open_padding(loaded_model: LoadedModel, given: Input) -> bool:
    """Whether this input's padding may hold anything, since a mask or the lengths say where it lies."""
    is_marked = any(other.is_length or other.real_flag is not None for other in loaded_model.inputs)
    return is_marked and given.is_signal and TIME in given.axes and not given.is_whole


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first - second).abs() if precision_of(first) else (first.long() - second.long()).abs().float()


def _largest(values: torch.Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0
