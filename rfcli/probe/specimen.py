"""A model on an input of one shape, and the tensor in it that stands for a reported layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from rfcli.analysis import Analysis, Field, analyse
from rfcli.errors import RfcliError
from rfcli.examine import Timed, timed_trace
from rfcli.examine.watching import outlet_of
from rfcli.harness.runner import ModelRaised, ModuleResult, Returned, quietly, run_untraced
from rfcli.harness.subject import Subject
from rfcli.jobs import Job
from rfcli.network.steps import ceil_div
from rfcli.trace.outlets import Placed


@dataclass(frozen=True)
class Specimen:
    job: Job
    timed: Timed
    analysis: Analysis
    position: int = 0
    """Which of the reported layers it is about."""

    @classmethod
    def of(cls, job: Job, subject: Subject) -> "Specimen":
        timed = timed_trace(subject, job.expected.layer, always=True)
        return cls(job, timed, analyse(job.adopted(timed.trace.network), job.expected.layer))

    @property
    def subject(self) -> Subject:
        return self.timed.trace.subject

    @property
    def layer(self) -> int:
        return self.analysis.reported[self.position].layer

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.analysis.fields[self.layer]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.subject.inputs[0].axes.values())

    def length_near(self, axis: int, wanted: int) -> int:
        """The least length from `wanted` up at which every stride leaves the remainder that it does now."""
        clock, length = self.fields[axis].clock, self.size[axis]
        return length + ceil_div(wanted - length, clock.advance) * clock.advance if clock else length

    def resized(self, size: Sequence[int]) -> "Specimen | None":
        """None if the model does not take that size, or has another field at it."""
        if tuple(size) == self.size:
            return self
        try:
            with quietly():
                other = replace(Specimen.of(self.job, self._subject_at(size)), position=self.position)
        except RfcliError:
            return None
        alike = len(other.analysis.reported) == len(self.analysis.reported) and other._measures == self._measures
        return other if alike else None

    @property
    def _measures(self) -> list[tuple[object, ...]]:
        return [(field.rf, field.jump, field.offset, field.reach) for field in self.fields]

    def _subject_at(self, size: Sequence[int]) -> Subject:
        return self.subject.resized(dict(zip(self.subject.inputs[0].axes, size)))

    def samples(self, size: Sequence[int] | None = None, seed: int = 0) -> list[torch.Tensor]:
        return self._subject_at(size or self.size).samples(seed)

    @cached_property
    def outlet(self) -> Placed:
        found = outlet_of(self.timed.trace, self.layer, (Returned, ModuleResult))
        if found is None:
            name = self.analysis.network.layers[self.layer].name
            raise RfcliError(f"{name} is the output of no module, so it cannot be watched; name a module with --layer")
        return found

    def run(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return run_untraced(self.subject, tensors, [self.outlet[0]])[0]

    def gradients(
        self, tensors: Sequence[torch.Tensor], chosen: torch.Tensor, weights: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """For each of the weights, the gradient at the first input of the chosen outputs so weighted."""
        first = tensors[0].clone().requires_grad_()

        def backward(found: list[torch.Tensor]) -> list[torch.Tensor]:
            result = found[0][chosen]
            if not result.requires_grad:
                return [torch.zeros_like(first) for _ in weights]
            grad = partial(torch.autograd.grad, result, first, retain_graph=True, materialize_grads=True)
            return [grad(own.to(result))[0] for own in weights]

        return run_untraced(self.subject, [first, *tensors[1:]], [self.outlet[0]], backward=backward)

    def labels(self, axis: int, output: torch.Tensor) -> torch.Tensor:
        """Each element's position on the axis; negative where it has none. It broadcasts to the output."""
        if self.fields[axis].size and (codes := self.outlet[1]):
            return torch.from_numpy(codes[axis].astype("int64")).to(output.device)
        dim = self._guessed_dim(axis, output)
        shape = [length if own == dim else 1 for own, length in enumerate(output.shape)]
        return torch.arange(1 if dim is None else output.shape[dim], device=output.device).reshape(shape)

    def _guessed_dim(self, axis: int, output: torch.Tensor) -> int | None:
        """Where the trace lost the axis: the dimension that grows with it."""
        shape, own = self.shape_at(axis, 2 * self.size[axis]), self.subject.inputs[0]
        if shape is not None and len(shape) == output.dim():
            return next((dim for dim, length in enumerate(shape) if length != output.shape[dim]), None)
        if output.dim() == len(own.shape):
            return own.axis_dims[axis]
        return next((dim for dim, length in enumerate(output.shape) if length == self.size[axis]), None)

    def shape_at(self, axis: int, length: int) -> torch.Size | None:
        """Of the output, when the input has this length on the axis. None if the model refuses it."""
        try:
            return self.run(self.samples((*self.size[:axis], length, *self.size[axis + 1 :]))).shape
        except ModelRaised:
            return None
