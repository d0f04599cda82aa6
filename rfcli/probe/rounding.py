"""Tells a change in a model's result from rounding.

Most kernels leave an output untouched, to the last bit, if only what it does not read changes. Some do not: an
FFT spreads its rounding errors over the whole axis. Those are small, and do not shrink when the change does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from rfcli.errors import ModelRaised

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_ULPS = 16
"""A change of up to this many times an element's own precision may come from the order of a sum."""
_SPREAD = 0.7
"""A change below epsilon ** this, times the largest change, is rounding too: a share of 10⁻⁵ in float32."""
_MOST_ROUNDING = 30
"""Rounding is at most this × √epsilon × the largest output: a hundredth of that output in float32."""
_OF_THE_RESPONSE = 1e-5
"""Two computations of one result, such as float32 sums, may differ by this share of what another input changes."""
_SMALL_PARTS = (1e-3, -1e-3, 7e-4, -7e-4, 4e-4)
"""The factors by which a perturbation is scaled down. A true effect shrinks with them, and rounding does not."""
_ENOUGH_ELEMENTS = 100
"""Among more elements than this, one scaled-down run is sure to show how large the rounding is."""
_SHRINKS_BY = 64
"""A true effect shrinks about 1000-fold with `_SMALL_PARTS`. One that shrinks by less than this is rounding."""
_PROPORTIONAL = 1e-3
"""A gradient that scales with its cause to within this relative tolerance is not rounding."""


@dataclass(frozen=True)
class Outcome:
    """A model's results on some inputs."""

    run: Run
    inputs: Sequence[torch.Tensor]
    results: list[torch.Tensor]
    _sizes: dict[int, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, inputs: Sequence[torch.Tensor]) -> "Outcome":
        return cls(run, inputs, run(inputs))

    def sizes(self, index: int) -> tuple[float, float]:
        """Returns the median and the largest size of a result's elements. Many perturbations share them."""
        if index not in self._sizes:
            size = _magnitude(self.results[index])
            self._sizes[index] = float(size[size > 0].nanmedian().nan_to_num()), float(size.max())
        return self._sizes[index]


@dataclass(frozen=True)
class Difference:
    """A model's results before and after a perturbation of its inputs."""

    before: Outcome
    after: Outcome
    opposite: "Difference | None" = None
    """The same perturbation with the other sign. Its scaled-down versions are those of this one too."""
    _scaled_down: dict[float, list[torch.Tensor]] = field(default_factory=dict)

    @property
    def exists(self) -> bool:
        """Whether anything finite differs at all."""
        return any(_distance(*pair).any() for pair in zip(self.before.results, self.after.results))

    def change(self, index: int, where: torch.Tensor | None = None) -> torch.Tensor:
        """Measures how far each element of a result has moved: 0 for rounding, an overflow, and outside `where`."""
        base = self.before.results[index]
        where = torch.ones((), dtype=torch.bool, device=base.device) if where is None else where
        distance = _distance(base, self.after.results[index])
        change = distance * where
        if not (precision := precision_of(base)) or not change.any():
            return change
        median, largest = self.before.sizes(index)
        noise = max(precision**_SPREAD * float(distance.max()), precision * max(_ULPS * median, largest))
        change *= (change > noise) & (change > _ULPS * precision * _magnitude(base))
        is_small = change < _MOST_ROUNDING * precision**0.5 * largest
        for results in (self.opposite or self)._gentler() if (change * is_small).any() else ():
            noise = _SHRINKS_BY * float((_distance(base, results[index]) * (is_small & where)).max())
            change = change.masked_fill(is_small & (change <= noise), 0)
            # Among many elements, one run shows the rounding. A few may all round the same way again by chance.
            if not (change * is_small).any() or (is_small & where).sum() > _ENOUGH_ELEMENTS:
                break
        return change

    def _gentler(self) -> Iterator[list[torch.Tensor]]:
        """Yields the results for scaled-down versions of the same perturbation; none if the input is tokens."""
        for part in _SMALL_PARTS if precision_of(self.before.inputs[0]) else ():
            if part not in self._scaled_down:
                inputs = scaled_down(self.before.inputs, self.after.inputs, part)
                try:
                    self._scaled_down[part] = self.before.run(inputs)
                except ModelRaised:  # A step backwards may leave the valid range. The change then stands.
                    continue
            yield self._scaled_down[part]


def part_way(old: torch.Tensor, new: torch.Tensor, part: float) -> torch.Tensor:
    """Goes this part of the way from `old` to `new`. An infinity that both hold, as a mask's fill, stays."""
    return old.where(old == new, old + (new - old) * part)


def scaled_down(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor], part: float) -> list[torch.Tensor]:
    """Returns the inputs with this part of a perturbation. Tokens cannot go part of the way, and stay as before."""
    return [part_way(old, new, part) if precision_of(old) else old for old, new in zip(before, after)]


def most_rounding(jitter: float, response: float, ulp: float) -> float:
    """Bounds how far two ways to compute one result may differ.

    `jitter` is the change in the result when the input's last digits change, and `response` that for another input.
    """
    return _ULPS * jitter + _OF_THE_RESPONSE * response + _ULPS / 2 * ulp


def scales_with_its_cause(effects: Sequence[torch.Tensor], scales: Sequence[float]) -> torch.Tensor:
    """Marks the elements of a gradient that scale with their cause. A true effect does, and rounding does not."""
    first = effects[0] / scales[0]
    is_true, precision = (first != 0) & first.isfinite(), max(_PROPORTIONAL, _ULPS / 2 * precision_of(first))
    for scale, effect in zip(scales[1:], effects[1:]):
        is_true &= (effect / scale - first).abs() <= precision * first.abs()
    return is_true


def precision_of(tensor: torch.Tensor) -> float:
    """Returns the machine epsilon of the tensor's dtype; 0 for integers and booleans."""
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def _magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.abs() if precision_of(tensor) else tensor.float().abs()).nan_to_num(0, 0, 0)


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape != second.shape:
        return torch.zeros(first.shape, device=first.device)
    return _magnitude(first - second if precision_of(first) else first.long() - second.long())
