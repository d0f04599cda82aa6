"""Measures how tensors grow with the input's length. That gives their time dimension and their length function."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property

from rfcli.errors import ModelRaised
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint, run_untraced
from rfcli.network import TIME, LengthFunction, ceil_div

Shape = tuple[int, ...]
Count = Callable[[int], int | None]
"""Maps an input length to the number of outputs; None if the model refuses that length."""
_LEAST_CHANGE = 8
"""The smallest change of length to try. A smaller one may leave a rounded size unchanged."""
_MOST_RISES = 12
"""How many increases of the output length to search for a period. Without one, only the slope is kept."""


def shapes_at(loaded_model: LoadedModel, hook_points: Sequence[HookPoint]) -> list[Shape] | None:
    """Runs the model, and returns the shape at each hook point; None if the model raises."""
    try:
        return [
            tuple(tensor.shape) for tensor in run_untraced(loaded_model, loaded_model.samples(), hook_points)
        ] or None
    except ModelRaised:
        return None


class Growth:
    """Measures and caches the shapes of tensors at different input lengths and batch sizes."""

    def __init__(
        self,
        loaded_model: LoadedModel,
        hook_points: Sequence[HookPoint],
        base: int,
        hop: int,
        axis: str = TIME,
        measure: Callable[[LoadedModel, Sequence[HookPoint]], list[Shape] | None] | None = None,
    ) -> None:
        """Measures near the length `base`. `hop` is a change of length that the model is likely to accept.

        `measure` takes the place of `shapes_at`, for a caller that knows some shapes already.
        """
        self.loaded_model, self.hook_points, self.base, self.hop = loaded_model, list(hook_points), base, hop
        self._axis, self._measure = axis, measure or shapes_at
        self._shapes: dict[tuple[int, int | None], list[Shape] | None] = {}
        if self.shapes(base) is None:
            self.base = loaded_model.inputs[0].axes[axis]

    def shapes(self, length: int, rows: int | None = None) -> list[Shape] | None:
        """Runs the model for the shape at each hook point; None if it refuses such an input."""
        key = length, rows or self.loaded_model.rows
        if key not in self._shapes:
            loaded_model = self.loaded_model.resized({self._axis: length} | ({"batch": rows} if rows else {}))
            self._shapes[key] = self._measure(loaded_model, self.hook_points) if length > 0 else None
        return self._shapes[key]

    def shape(self, hook_point: HookPoint, length: int, rows: int | None = None) -> Shape | None:
        shapes = self.shapes(length, rows)
        return shapes[self.hook_points.index(hook_point)] if shapes else None

    def _other_lengths(self) -> Iterator[int]:
        change = self.hop * ceil_div(_LEAST_CHANGE, self.hop)
        lengths = (self.base + change, self.base - change, 2 * self.base, self.base // 2)
        return filter(self.shapes, lengths if self.shapes(self.base) else ())

    @cached_property
    def other_length(self) -> int | None:
        """A length other than `base` that the model accepts, with the same remainder of the hop if possible."""
        return next(self._other_lengths(), None)

    def _changes(self, hook_point: HookPoint) -> tuple[int, list[int]] | None:
        """Finds a length at which the tensor has another shape, and the dimensions that differ."""
        base_shape = self.shape(hook_point, self.base) or ()
        for length in self._other_lengths():
            other_shape = self.shape(hook_point, length) or ()
            if base_shape != other_shape and len(base_shape) == len(other_shape):
                return length, [dim for dim in range(len(base_shape)) if base_shape[dim] != other_shape[dim]]
        return None

    def growing_dims(self, hook_point: HookPoint) -> list[int] | None:
        """Finds the dimensions that grow with the input; None if the model takes only one length."""
        return (self._changes(hook_point) or (0, []))[1] if self.other_length else None

    def row_dim(self, hook_point: HookPoint, rows: int) -> int | None:
        """Finds the tensor's batch dimension; None if it has none, as with a loss."""
        batched, single = self.shape(hook_point, self.base, rows), self.shape(hook_point, self.base, 1)
        if batched is None or batched == single:
            return None
        if single and len(single) == len(batched):
            return next((dim for dim in range(len(single)) if batched[dim] == rows * single[dim]), None)
        return batched.index(rows) if rows in batched else None

    def length_fn(
        self, hook_point: HookPoint, dim: int, per_step: int, guess: LengthFunction | None
    ) -> LengthFunction | None:
        """Measures the length function along `dim`. Returns `guess` if it fits, and None if the tensor does not grow.

        If the model refuses most lengths, the result has only the jump and the samples that unpadded layers use up.
        """
        rank = len(self.shape(hook_point, self.base) or ())
        seen: dict[int, int] = {}

        def count(length: int) -> int | None:
            shape = self.shape(hook_point, length)
            if shape is None or len(shape) != rank:
                return None
            return seen.setdefault(length, shape[dim] // per_step)

        far, dims = self._changes(hook_point) or (0, [])
        if dim not in dims:
            return None
        if guess:
            gain = guess.needs(guess.length(self.base) + 1)
            tried = (self.base, far, self.base + 1, self.base - 1, gain, gain - 1)
            if all(count(length) in (None, guess.length(length)) for length in tried):
                return guess
        low, high = sorted((self.base, far))
        fewest, most = count(low) or 0, count(high) or 0
        if most <= fewest:
            return None
        if exact := _from_rises(count, low, seen):
            return exact
        jump = Fraction(high - low, most - fewest)
        return LengthFunction.steady(
            jump, max(Fraction(0), min(length - outputs * jump for length, outputs in seen.items()))
        )


def _from_rises(count: Count, start: int, seen: dict[int, int]) -> LengthFunction | None:
    """Finds the input lengths at which the output grows, until they repeat in a way that fits all of `seen`."""
    rises: list[tuple[int, int]] = []
    length, gap = start, 1
    while len(rises) < _MOST_RISES and (rise := _next_rise(count, length, gap, 2 * start + _LEAST_CHANGE)):
        length, gap = rise, rise - length
        rises.append((rise, count(rise) or 0))
        for period in range(1, len(rises) // 2 + 1):
            length_fn, cap = _repeating(rises[: period + 1]), max(seen.values())
            # An output that is cut to a fixed length stops growing, but keeps its length function.
            if len(rises) > 2 and all(
                outputs == min(length_fn.length(length), cap) for length, outputs in seen.items()
            ):
                return length_fn
    return None


def _next_rise(count: Count, start: int, likely: int, furthest: int) -> int | None:
    """Returns the next length with more outputs; None if the model refuses a length before it, or stops growing."""
    before, low, step = count(start), start, likely
    while (after := count(low + step)) == before and step <= furthest:
        low, step = low + step, 2 * step
    high, middle = low + step, low + step - 1
    while after is not None and after != before and high - low > 1:
        if (between := count(middle)) is None:
            return None
        low, high = (middle, high) if between == before else (low, middle)
        middle = (low + high) // 2
    return high if after is not None and before is not None and (count(high) or 0) > before else None


def _repeating(rises: list[tuple[int, int]]) -> LengthFunction:
    """Returns the length function whose period runs from the first increase in `rises` to the last."""
    (start, fewest), (stop, most) = rises[0], rises[-1]
    shortest = []
    for count in range(most - fewest):
        periods, phase = divmod(count - fewest - 1, most - fewest)
        shortest.append(
            next(length for length, outputs in rises if outputs > fewest + phase) + periods * (stop - start)
        )
    return LengthFunction(tuple(shortest), stop - start)
