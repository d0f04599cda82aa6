"""Three ways to see which outputs an input moves. Each alone misses some, or finds too many.

A nudge proves a tap, but misses the weakest. A gradient proves weak ones too, but misses those behind
a ReLU or a maximum. NaN finds them all, but also crosses masks, since 0 × NaN is NaN.
"""

import numpy as np
import torch

from rfcli.analysis.locate import Flags
from rfcli.errors import RfcliError
from rfcli.probe.specimen import Specimen
from rfcli.trace.running import ModelRaised

_NUDGE = 8.0
_ROUNDING = 16
"""A change of up to this many times the precision may come from the order of a sum."""


class Prober:
    def __init__(self, specimen: Specimen, axis: int) -> None:
        self.specimen, self.inputs = specimen, specimen.samples()
        name = specimen.analysis.network.axes[axis]
        given = specimen.subject.inputs
        self.dims = {index: own.axis_dims[list(own.axes).index(name)] for index, own in enumerate(given) if own.axes}
        self.noise = specimen.samples(seed=1)
        with torch.no_grad():
            self.base = specimen.run(self.inputs).clone()
        self.labels = specimen.labels(axis, self.base).expand(self.base.shape)
        self.outputs = int(self.labels.max()) + 1
        finite = self.base[self.base.isfinite()]
        if not finite.numel():
            raise RfcliError(f"{specimen.subject.name} gives only NaN or infinity on noise, so nothing can be measured")
        inexact = self.base.is_floating_point() or self.base.is_complex()
        self.tolerance = _ROUNDING * torch.finfo(self.base.dtype).eps * float(finite.abs().max()) if inexact else 0.0
        if self._moved(self._run(self.inputs)).any():
            raise RfcliError(f"{specimen.subject.name} gives another result each time it runs on the same input")

    def nudged(self, span: slice) -> Flags:
        """The outputs that change when the inputs in this span do."""
        return self._moved(self._run(self._changed(span, _NUDGE))) | self._moved(
            self._run(self._changed(span, -_NUDGE))
        )

    def poisoned(self, span: slice) -> Flags | None:
        """The outputs that turn NaN; None if the model takes no NaN."""
        if not all(self.inputs[index].is_floating_point() for index in self.dims):
            return None
        try:
            return self._by_position(self._run(self._changed(span, float("nan"))).isnan() & ~self.base.isnan())
        except ModelRaised:
            return None

    def gradient(self, output: int) -> Flags | None:
        """The inputs that have a gradient from this output; None if the model gives none."""
        first = self.inputs[0].clone()
        try:
            result = self.specimen.run([first.requires_grad_(), *self.inputs[1:]])[self.labels == output]
            weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
            (gradient,) = torch.autograd.grad(result, first, weights)
        except (RuntimeError, ModelRaised):
            return None
        moved = (gradient != 0) & gradient.isfinite()
        return np.asarray(moved.movedim(self.dims[0], 0).reshape(first.shape[self.dims[0]], -1).any(1).cpu())

    def _changed(self, span: slice, size: float) -> list[torch.Tensor]:
        tensors = [tensor.clone() for tensor in self.inputs]
        for index, dim in self.dims.items():
            part, noise = (tensor.movedim(dim, 0)[span] for tensor in (tensors[index], self.noise[index]))
            if part.is_floating_point() or part.is_complex():
                part += size * noise
            else:
                part.zero_()  # Integers start as the token 1, and every vocabulary has a token 0.
        return tensors

    def _run(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        with torch.no_grad():
            result = self.specimen.run(tensors)
        if result.shape != self.base.shape:
            raise RfcliError(f"the shape of the output of {self.specimen.subject.name} depends on its input's values")
        return result

    def _moved(self, result: torch.Tensor) -> Flags:
        changed = (result - self.base).abs() > self.tolerance if self.tolerance else result != self.base
        return self._by_position(changed & ~result.isnan() & ~self.base.isnan())

    def _by_position(self, flags: torch.Tensor) -> Flags:
        labels = self.labels[flags]
        return np.asarray(torch.bincount(labels[labels >= 0], minlength=self.outputs).cpu() > 0)
