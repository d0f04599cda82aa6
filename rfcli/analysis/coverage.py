"""Whether a field is wide enough for an object, and whether it is wider than the input can use."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from rfcli.analysis.run import Analysis
from rfcli.network import INPUT, Reach, Role

EFFECTIVE_SHARE = Fraction(471, 1000)
"""A rule of thumb for the part of the window that carries most of the influence."""

Verdict = Literal["fully seen", "partly seen", "not covered"]


@dataclass(frozen=True)
class ObjectCoverage:
    """Compares an object's size with a layer's receptive field, on the narrowest of the judged axes."""

    size: int
    rf: int | None
    sees_further: bool
    """Whether recurrence or attention sees past the window, so that too small a window proves nothing."""

    @classmethod
    def of(cls, analysis: Analysis, layer: int, size: int) -> "ObjectCoverage":
        fields = [analysis.fields[layer][axis] for axis in analysis.judged_axes]
        rf = min(field.rf or 0 for field in fields) or None
        return cls(size, rf, all(field.unbounded and field.reach != Reach.LOCAL for field in fields))

    @property
    def by_rule(self) -> Fraction | None:
        """The effective receptive field by the rule of thumb."""
        return None if self.rf is None else EFFECTIVE_SHARE * self.rf

    def verdict(self, effective: Fraction | int | None) -> Verdict | None:
        """Returns how well the object is seen, given the width of the effective field; None if that is unknown."""
        if self.rf is None or effective is None:
            return None
        if self.size <= effective:
            return "fully seen"
        return None if self.sees_further else "partly seen" if self.size <= self.rf else "not covered"


def beyond_the_input(analysis: Analysis) -> list[int]:
    """Returns the convolutions that widen a window which already exceeds the input, even along its shortest path."""
    layers = analysis.network.layers

    def adds_nothing(index: int) -> bool:
        edge = layers[index].edges[0]
        widened = [axis for axis, step in enumerate(edge.steps) if step.kernel_size > 1]
        seen, size = analysis.narrowest[edge.source], layers[INPUT].size
        return bool(widened) and all((seen[axis] or 0) > (size[axis] or float("inf")) for axis in widened)

    return [
        index for index in analysis.feeding_reported() if layers[index].role == Role.CONVOLUTION and adds_nothing(index)
    ]


def fixed_size_layer(analysis: Analysis, layer: int, axis: int) -> int | None:
    """Returns the first layer that feeds this one, itself included, whose window grows with the input."""
    layers = analysis.network.layers
    return next((index for index in analysis.network.feeding([layer]) if axis in layers[index].fixed_axes), None)
