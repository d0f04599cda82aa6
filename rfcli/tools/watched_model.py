"""A model at one input shape, with the tensor in it that corresponds to a reported layer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import torch

from rfcli.analysis import Analysis, Field
from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.hook_points import Placed
from rfcli.gate import Baseline, baseline_of
from rfcli.gate.hook_points import hook_point_of
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import ModuleResult, Returned, run_untraced
from rfcli.model.sandbox import quietly
from rfcli.network import aligned
from rfcli.probe.growth import Growth
from rfcli.project.jobs import Job

Progress = Callable[[list[int]], Iterable[int]]
"""Wraps the iterations of a long measurement, to show its progress."""


@dataclass(frozen=True)
class WatchedModel:
    job: Job
    baseline: Baseline
    analysis: Analysis
    position: int = 0
    """The index of the watched layer among the reported layers."""

    @classmethod
    def of(cls, job: Job, loaded_model: LoadedModel) -> "WatchedModel":
        baseline = baseline_of(loaded_model, job.expected.layer, always=True)
        return cls(job, baseline, replace(baseline.analysis, network=job.adopted(baseline.trace.network)))

    @property
    def loaded_model(self) -> LoadedModel:
        return self.baseline.trace.loaded_model

    @property
    def layer(self) -> int:
        return self.analysis.reported[self.position].layer

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.analysis.fields[self.layer]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.loaded_model.inputs[0].axes.values())

    def length_near(self, axis: int, wanted: int) -> int:
        """Returns the shortest length from `wanted` up at which every stride leaves the same remainder as now."""
        length_fn, length = self.fields[axis].length_fn, self.size[axis]
        return aligned(wanted, length, length_fn.advance) if length_fn else length

    def resized(self, size: Sequence[int]) -> "WatchedModel | None":
        """Returns the model at another input size; None if it refuses that size, or has another field there."""
        if tuple(size) == self.size:
            return self
        try:
            with quietly():
                loaded_model = self.loaded_model.resized(dict(zip(self.analysis.network.axes, size)))
                other = replace(WatchedModel.of(self.job, loaded_model), position=self.position)
        except RfcliError:
            return None
        has_same_field = (
            len(other.analysis.reported) == len(self.analysis.reported) and other._measures == self._measures
        )
        return other if has_same_field else None

    @property
    def _measures(self) -> list[tuple[object, ...]]:
        return [(field.rf, field.jump, field.offset, field.reach) for field in self.fields]

    @cached_property
    def hook_point(self) -> Placed:
        placed = hook_point_of(self.baseline.trace, self.layer, (Returned, ModuleResult))
        if placed is None:
            name = self.analysis.network.layers[self.layer].name
            raise RfcliError(f"{name} is the output of no module, so it cannot be watched; name a module with --layer")
        return placed

    def run(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return run_untraced(self.loaded_model, tensors, [self.hook_point[0]])[0]

    def gradients(
        self, tensors: Sequence[torch.Tensor], chosen: torch.Tensor, weights: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """For each of `weights`, returns the first input's gradient of the weighted sum of the `chosen` outputs."""
        first = tensors[0].clone().requires_grad_()

        def backward(found: list[torch.Tensor]) -> list[torch.Tensor]:
            result = found[0][chosen]
            if not result.requires_grad:
                return [torch.zeros_like(first) for _ in weights]
            grad = partial(torch.autograd.grad, result, first, retain_graph=True, materialize_grads=True)
            return [grad(weight.to(result))[0] for weight in weights]

        return run_untraced(self.loaded_model, [first, *tensors[1:]], [self.hook_point[0]], backward=backward)

    def labels(self, axis: int, output: torch.Tensor) -> torch.Tensor:
        """Returns each output element's position on the axis, or a negative number. It broadcasts to the output."""
        if self.fields[axis].size and (codes := self.hook_point[1]):
            return torch.from_numpy(codes[axis].astype("int64")).to(output.device)
        main, dims = self.loaded_model.inputs[0], self.growth(axis).growing_dims(self.hook_point[0])
        if dims is None:  # The model accepts only one length, so guess from the shape.
            same_length = [dim for dim, length in enumerate(output.shape) if length == self.size[axis]]
            dims = [main.axis_dims[axis]] if output.dim() == len(main.shape) else same_length
        shape = [length if dim in dims[:1] else 1 for dim, length in enumerate(output.shape)]
        return torch.arange(prod(shape), device=output.device).reshape(shape)

    def growth(self, axis: int) -> Growth:
        return Growth(self.loaded_model, [self.hook_point[0]], self.size[axis], 1, self.analysis.network.axes[axis])
