"""How a layer's length grows with the input's. That determines its jump, and when each output is due."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil

from rfcli.network.counts import ceil_div
from rfcli.network.cycle import TooManyPhases, common_period, compose
from rfcli.network.layers import INPUT, Layer
from rfcli.network.steps import SAME, Step


@dataclass(frozen=True)
class LengthFunction:
    """The number of outputs as a function of the input's length. The default is that of the input itself.

    >>> from rfcli.network.steps import Window
    >>> unpadded = LengthFunction().through(Window(kernel=4, stride=2))
    >>> unpadded.length(10), unpadded.needs(1), unpadded.due(0)
    (4, 4, 3)
    """

    shortest: tuple[int, ...] = (0,)
    """The shortest input length that yields 0, 1, ... outputs, over one period."""
    advance: int = 1
    eats: Fraction | None = None
    """Overrides `eaten`, where that was measured and does not follow from `shortest`."""

    @classmethod
    def steady(cls, jump: Fraction, eaten: Fraction) -> "LengthFunction":
        """Returns the length function whose outputs are each due exactly at the sample that they stand for."""
        return cls(tuple(ceil(count * jump + eaten) for count in range(jump.denominator)), jump.numerator, eaten)

    @cached_property
    def jump(self) -> Fraction:
        return Fraction(self.advance, len(self.shortest))

    @cached_property
    def eaten(self) -> Fraction:
        """The number of input samples by which unpadded layers shorten the signal."""
        period = len(self.shortest)
        least = min(need * period - count * self.advance for count, need in enumerate(self.shortest))
        return Fraction(max(0, least), period) if self.eats is None else self.eats

    def needs(self, count: int) -> int:
        """Returns the shortest input length that yields `count` outputs."""
        periods, phase = divmod(count, len(self.shortest))
        return self.shortest[phase] + periods * self.advance

    def length(self, available: int) -> int:
        """Returns the number of outputs for an input of this length."""
        period = len(self.shortest)
        return max(count + (available - need) // self.advance * period for count, need in enumerate(self.shortest))

    def due(self, n: int, chunk: int = 1) -> int:
        """Returns the input sample at which output n is due, rounded up to the end of its chunk.

        That is the earlier of the sample that lets the output exist and the sample that the output stands for.
        """
        period, (eaten, parts) = len(self.shortest), self.eaten.as_integer_ratio()
        stands_for = ceil_div((n + 1) * self.advance * parts + eaten * period, period * parts) - 1
        return ceil_div(min(self.needs(n + 1), stands_for + 1), chunk) * chunk - 1

    def at_one_size(self, size: int, input_size: int) -> "LengthFunction":
        """Returns an evenly spaced length function if the period has grown longer than the axis, and otherwise self."""
        return self if len(self.shortest) <= size else LengthFunction.steady(Fraction(input_size, size), Fraction(0))

    def through(self, step: Step) -> "LengthFunction | None":
        """Returns the length function after this step; None if this input does not determine the step's length."""
        local = step.local
        if local is None or not local.sets_length:
            return None
        if local == SAME:
            return self
        period = (local.rate.numerator, local.rate.denominator)
        count, advance = compose((len(self.shortest), self.advance), period)
        return LengthFunction(tuple(self.needs(local.needs(outputs)) for outputs in range(count)), advance)


def slowest(length_fns: Sequence[LengthFunction]) -> LengthFunction:
    """Returns the length function of a merge, which is as long as its shortest branch."""
    distinct = list(dict.fromkeys(length_fns))
    # A branch that was resized to match another has an irregular jump, so use the simplest jump.
    jump = min((length_fn.jump for length_fn in distinct), key=lambda j: (j.denominator, j))
    pacing = [length_fn for length_fn in distinct if length_fn.jump == jump]
    if len(pacing) == 1:
        return pacing[0]
    count = common_period(len(length_fn.shortest) for length_fn in pacing)
    return LengthFunction(
        tuple(max(length_fn.needs(n) for length_fn in pacing) for n in range(count)), int(count * jump)
    )


def length_fns_after(layers: Sequence[Layer], axis: int, start: int = INPUT) -> dict[int, LengthFunction]:
    """Returns the length function of each layer that descends from `start`, as if that were the input."""
    length_fns, without_pattern = {start: LengthFunction()}, set[int]()
    for index, layer in enumerate(layers[start + 1 :], start + 1):
        known = [(edge.source, edge.steps[axis]) for edge in layer.edges if edge.source in length_fns]
        with suppress(TooManyPhases):  # The analysis reports such a layer as unknown.
            if arrivals := [length_fn for source, step in known if (length_fn := length_fns[source].through(step))]:
                length_fns[index] = (start == INPUT and layer.measured_length_fns.get(axis)) or slowest(arrivals)
        if any(source in without_pattern or (step.local and not step.local.repeats) for source, step in known):
            without_pattern.add(index)
            if index in length_fns and (size := layer.size[axis]) and (input_size := layers[start].size[axis]):
                length_fns[index] = length_fns[index].at_one_size(size, input_size)
    return length_fns


def can_agree(length_fns: Sequence[LengthFunction]) -> bool:
    """Whether these length functions, which share a jump, have the same value for some input length."""
    return any(
        max(length_fn.needs(count) for length_fn in length_fns)
        < min(length_fn.needs(count + 1) for length_fn in length_fns)
        for count in range(common_period(len(length_fn.shortest) for length_fn in length_fns))
    )
