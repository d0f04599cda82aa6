"""A model on an input of one shape, and the tensor in it that stands for a reported layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from rfcli.analysis import Analysis, Field, analyse
from rfcli.errors import RfcliError
from rfcli.harness.outputs import Outlet, first_tensor, named_tensors
from rfcli.harness.places import place_of
from rfcli.harness.state import borrowed
from rfcli.jobs import Job
from rfcli.network import SAME
from rfcli.network.steps import ceil_div
from rfcli.trace import Subject, full_trace
from rfcli.trace.running import ModelRaised, Trace


class _Reached(BaseException):
    """Ends a run early. Not an `Exception`, so that the model does not catch it."""


@dataclass(frozen=True)
class Specimen:
    job: Job
    trace: Trace
    analysis: Analysis
    position: int = 0
    """Which of the reported layers it is about."""

    @classmethod
    def of(cls, job: Job, subject: Subject) -> "Specimen":
        trace = full_trace(subject)
        return cls(job, trace, analyse(job.adopted(trace.network), job.expected.layer))

    @property
    def subject(self) -> Subject:
        return self.trace.subject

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
            other = replace(Specimen.of(self.job, self._subject_at(size)), position=self.position)
        except RfcliError:
            return None
        alike = len(other.analysis.reported) == len(self.analysis.reported) and other._measures == self._measures
        return other if alike else None

    @property
    def _measures(self) -> list[tuple[object, ...]]:
        return [(field.rf, field.jump, field.offset, field.reach) for field in self.fields]

    def _subject_at(self, size: Sequence[int]) -> Subject:
        lengths = dict(zip(self.subject.inputs[0].axes, size))
        return replace(self.subject, inputs=tuple(given.resized(lengths) for given in self.subject.inputs))

    def samples(self, size: Sequence[int] | None = None, seed: int = 0) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [given.sample(self.subject.model, generator) for given in self._subject_at(size or self.size).inputs]

    @cached_property
    def outlet(self) -> Outlet:
        found = next((self.trace.outlets[index] for index in self._twins() if index in self.trace.outlets), None)
        if found is None:
            name = self.analysis.network.layers[self.layer].name
            raise RfcliError(f"{name} is the output of no module, so it cannot be watched; name a module with --layer")
        return found

    def _twins(self) -> Iterator[int]:
        """The reported layer, then those that only pointwise layers part from it."""
        layers = self.analysis.network.layers
        roots = list(range(len(layers)))
        for index, layer in enumerate(layers):
            if len(layer.edges) == 1 and set(layer.edges[0].steps) == {SAME}:
                roots[index] = roots[layer.edges[0].source]
        yield self.layer
        yield from (index for index, root in enumerate(roots) if root == roots[self.layer])

    def run(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Every run starts from the same state, so only the input can change the result."""
        model, outlet, caught = self.subject.model, self.outlet, []

        def catch(module: Any, args: Any, output: Any) -> None:
            caught.append(first_tensor(output))
            raise _Reached

        with borrowed(model):
            torch.manual_seed(0)
            if outlet.module is not None:
                model.get_submodule(outlet.module).register_forward_hook(catch)
            try:
                return dict(named_tensors(model(*(tensor.clone() for tensor in tensors))))[outlet.output]
            except _Reached:
                return caught[0]  # type: ignore[return-value]
            except (Exception, SystemExit) as error:
                message = f"{self.subject.name} raised {type(error).__name__} on a probing input: {error}"
                raise ModelRaised(message, place_of(error)) from None

    def labels(self, axis: int, output: torch.Tensor) -> torch.Tensor:
        """Each element's position on the axis; negative where it has none. It broadcasts to the output."""
        if self.fields[axis].size and self.outlet.codes:
            return torch.from_numpy(self.outlet.codes[axis].astype("int64")).to(output.device)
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
            with torch.no_grad():
                return self.run(self.samples((*self.size[:axis], length, *self.size[axis + 1 :]))).shape
        except ModelRaised:
            return None
