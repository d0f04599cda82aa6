"""Three ways to see which outputs an input moves. Each alone misses some, or finds too many.

A nudge proves a tap, but misses the weakest. A gradient proves weak ones too, but misses those behind
a ReLU or a maximum. NaN finds them all, but also crosses masks, since 0 × NaN is NaN.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rfcli.analysis.connections import Flags
from rfcli.errors import ModelRaised, RfcliError
from rfcli.model.operators import Invocation
from rfcli.model.runner import run_whole
from rfcli.probe.perturbation import Span, replaced, unlike
from rfcli.probe.rounding import Difference, Outcome, precision_of, scales_with_its_cause
from rfcli.tools.watched_model import WatchedModel

_PYTORCHS_OWN = {"aten", "prim", "prims", "profiler"}
_NUDGE = 8.0
"""The size of a nudge in standard deviations, large enough to get past a ReLU or a maximum."""
_GRADIENT_SCALES = (1, 1.37, 2.91)
"""Scales for the gradient. Their ratios are not powers of two, so that each one rounds differently."""


class Prober:
    """Probes a model along one axis with nudges, NaN and gradients."""

    def __init__(self, watched: WatchedModel, axis: int) -> None:
        self.watched, self.inputs = watched, watched.loaded_model.samples()
        self._axis = name = watched.analysis.network.axes[axis]
        given = watched.loaded_model.inputs
        self.dims = {
            index: described.axis_dims[list(described.axes).index(name)]
            for index, described in enumerate(given)
            if described.axes
        }
        self._gradients: dict[int, Flags | None] = {}
        self.noise = watched.loaded_model.samples(seed=1)
        self.baseline = Outcome(lambda tensors: [self._run(tensors)], self.inputs, [watched.run(self.inputs)])
        (self.base,) = self.baseline.results
        self.labels = watched.labels(axis, self.base).expand(self.base.shape)
        self.outputs = int(self.labels.max()) + 1
        if not self.base.isfinite().any():
            raise RfcliError(
                f"{watched.loaded_model.name} gives only NaN or infinity on noise, so nothing can be measured"
            )
        if not torch.isclose(self._run(self.inputs), self.base, 1e-3, 1e-4, equal_nan=True).all():
            raise RfcliError(f"{watched.loaded_model.name} gives another result each time it runs on the same input")

    @cached_property
    def _may_take_nan(self) -> bool:
        """Whether NaN is safe to feed. An operator outside PyTorch may crash on it, as deformable convolution does."""
        namespaces = set()

        def note(invoked: Invocation) -> Any:
            namespaces.add(invoked.func.namespace)
            return invoked.run()

        if not all(self.inputs[index].is_floating_point() for index in self.dims):
            return False
        run_whole(self.watched.loaded_model, note)
        return namespaces <= _PYTORCHS_OWN

    def nudged(self, span: slice) -> Flags:
        """Marks the outputs that change when the inputs in this span are nudged."""
        return self._by_position(self._change(span) > 0)

    def change(self, output: int, position: int) -> float:
        """Measures by how much this output moves when this input is nudged."""
        return float(self._change(slice(position, position + 1))[self.labels == output].max())

    def _change(self, span: slice) -> torch.Tensor:
        up, down = (Outcome.of(self.baseline.run, self._changed(span, size)) for size in (_NUDGE, -_NUDGE))
        upwards = Difference(self.baseline, up)
        return upwards.change(0).maximum(Difference(self.baseline, down, opposite=upwards).change(0))

    def poisoned(self, span: Span) -> Flags | None:
        """Marks the outputs that become NaN when this span is NaN; None if the model cannot take NaN."""
        if not self._may_take_nan:
            return None
        try:
            return self._by_position(self._run(self._changed(span, float("nan"))).isnan() & ~self.base.isnan())
        except ModelRaised:
            return None

    def reads_only(self, output: int, window: Flags) -> bool:
        """Whether this output is unaffected by both NaN and a nudge at all the inputs outside `window`."""
        others = torch.from_numpy(~window)
        poisoned = self.poisoned(others)
        if poisoned is None or poisoned[output] or not poisoned.any():
            return False
        nudged = Outcome.of(self.baseline.run, self._changed(others, _NUDGE))
        return not Difference(self.baseline, nudged).change(0, self.labels == output).any()

    def gradient(self, output: int) -> Flags | None:
        """Marks the inputs that get a gradient from this output; None if no gradient can be computed."""
        if output not in self._gradients:
            self._gradients[output] = self._gradient(output)
        return self._gradients[output]

    def _gradient(self, output: int) -> Flags | None:
        chosen = self.labels == output
        weights = torch.randn(int(chosen.sum()), generator=torch.Generator().manual_seed(0))
        try:
            first, *others = self.watched.gradients(
                self.inputs, chosen, [weights * scale for scale in _GRADIENT_SCALES]
            )
        except (RuntimeError, ModelRaised):
            return None
        moved = scales_with_its_cause([first, *others], _GRADIENT_SCALES)
        return np.asarray(moved.movedim(self.dims[0], 0).reshape(first.shape[self.dims[0]], -1).any(1).cpu())

    def _changed(self, span: Span, size: float) -> list[torch.Tensor]:
        given = self.watched.loaded_model.inputs
        others = [
            tensor + size * noise if precision_of(tensor) else unlike(described, tensor, noise)
            for described, tensor, noise in zip(given, self.inputs, self.noise)
        ]
        return replaced(given, self.inputs, others, self._axis, span)

    def _run(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        result = self.watched.run(tensors)
        if result.shape != self.base.shape:
            raise RfcliError(
                f"the shape of the output of {self.watched.loaded_model.name} depends on its input's values"
            )
        return result

    def _by_position(self, flags: torch.Tensor) -> Flags:
        # One flag for each label, since picking from all the channels would take as long as a run.
        shared = [dim for dim, stride in enumerate(self.labels.stride()) if not stride]
        flags = flags.any(shared, keepdim=True) if shared else flags
        labels = self.labels.as_strided(flags.shape, self.labels.stride())[flags]
        return np.asarray(torch.bincount(labels[labels >= 0], minlength=self.outputs).cpu() > 0)
