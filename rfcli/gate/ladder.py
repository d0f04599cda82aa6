"""Chooses the ladder: the input lengths at which a model is judged, within a machine-independent work budget."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import gcd, inf

from rfcli.analysis import Analysis
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.gate.runs import Runs
from rfcli.model.loaded_model import LoadedModel
from rfcli.network import Window, aligned, ceil_div
from rfcli.probe.paths import Path

_USUAL_TOP = 1024
"""The default top of the ladder. It gets past common thresholds, such as 512 and 1,024, and is still cheap."""
_CHUNKS = 3
"""The chunks to go past. A scan may be right in its first chunk and across the first border, yet wrong later."""
_FILLS_A_CHUNK = 1 / 4
"""Right padding above this fraction of the padded length is too much for a kernel, so it fills up a chunk."""
_ON_THE_LADDER = 32
"""The default lengths already lie close on both sides of any threshold up to this value."""
_MOST_NUMBERS = 8
_LONGEST_NUMBER = 1 << 16
"""A larger number in a model is hardly a length, unless its name says so."""
_WORK = 2e8
"""The total work budget for lengths that no chunk or window calls for. A billion takes about a second."""
_WORK_PER_WINDOW = 1e9
"""The work budget for one length that goes past a chunk or a window."""
_GIVEN_CALLS, _GIVEN_CALLS_PER_WINDOW = 3, 12
"""The two budgets above, as multiples of the work of the user's call. The larger budget applies."""
_STEPS = 1024
"""Caps the budget of `_GIVEN_CALLS` at the work of this many input steps."""
_TRACED, _TRACED_PER_WINDOW = 2e5, 1e6
"""Limits on operators × hops for a trace beyond the given length: by default, and to get past a window."""


@dataclass(frozen=True)
class Ladder:
    lengths: tuple[int, ...]
    """The lengths, in ascending order. The model may refuse some."""
    works: dict[int, int]
    """The work of one forward pass, for each length that the model accepts."""
    traced: int | None
    """A length above the given one, with the same remainder modulo the hop, that is traced whatever its path is."""
    unreached: tuple[str, ...]
    """The names and sizes of the chunks and windows that the ladder does not go far enough past."""


def ladder_of(
    baseline: Baseline, loaded_model: LoadedModel, chunk: int, min_length: int, max_length: int | None
) -> Ladder:
    analysis, runs = baseline.analysis, baseline.runs
    given, hop, costs = loaded_model.length, hop_of(analysis), _Costs(loaded_model, runs, baseline.given_length)
    windows = _windows(analysis, runs, _chunks_padded_to(costs, min_length, chunk))
    top = max_length or max(_USUAL_TOP, 1 << given.bit_length()) + 1
    needed = {length: size for size in windows for length in (size + 1, _CHUNKS * size + 1)}
    if max_length:
        needed |= dict.fromkeys([*(power + 1 for power in _powers(max_length)), max_length], 0)
    first = [min_length, *(power + 1 for power in _powers(top)), *(hop * power for power in _powers(top // hop))]
    second = [*_at_and_just_below(_powers(top)), *_at_and_just_below(windows), *_beyond_numbers(runs)]

    lengths, spent = {given}, 0.0
    for rungs in (sorted({*first, *needed}), sorted(set(second))):
        for rung in rungs:
            length = ceil_div(rung, chunk) * chunk
            if length in lengths or not min_length <= length <= (max_length or length):
                continue
            work = costs.estimated(length, is_linear=_is_a_chunk(windows.get(needed.get(rung, 0), "")))
            if rung in needed and (max_length or work <= max(_WORK_PER_WINDOW, _GIVEN_CALLS_PER_WINDOW * costs.given)):
                lengths.add(costs.measured(length))
            elif spent + work <= max(_WORK, costs.given * min(_GIVEN_CALLS, _STEPS / given)):
                lengths.add(costs.measured(length))
                spent += work
    unreached = tuple(f"{name} {size:,}" for size, name in sorted(windows.items()) if max(lengths) <= _CHUNKS * size)
    works = {length: path.work for length, path in costs.paths.items()}
    return Ladder(tuple(sorted(lengths)), works, _longest_traced(analysis, costs, windows, hop * chunk), unreached)


def _windows(analysis: Analysis, runs: Runs, chunks: Iterable[int]) -> dict[int, str]:
    """Returns the sizes of the model's chunks and windows, each with its name."""
    timing, layers = analysis.timing, analysis.network.layers
    assert timing is not None
    names_by_size = dict.fromkeys(chunks, "chunk") | {hop_of(analysis): "hop"}
    for layer, field in zip(layers, timing.fields):
        pads = (step for step in layer.along(timing.axis) if isinstance(step, Window) and step.kernel == 1)
        # This much right padding fills up a single chunk that holds the whole input.
        if (
            field.size
            and field.jump == 1
            and any(not pad.before and pad.after > _FILLS_A_CHUNK * field.size for pad in pads)
        ):
            names_by_size[field.size] = "chunk"
    return {size: name for size, name in (names_by_size | runs.numbers.lengths).items() if size > 1}


def _chunks_padded_to(costs: "_Costs", min_length: int, chunk: int) -> set[int]:
    """Returns the chunks to which the model pads both of the two shortest inputs. The given one may need no padding."""
    shortest = ceil_div(min_length, chunk) * chunk

    def one_chunk_of(size: int) -> int:
        """An input of more than half the size may fill several chunks. The next size up then shows one."""
        larger = costs.padded_sizes(ceil_div(size + 1, chunk) * chunk) if size < 2 * shortest else ()
        return max((gcd(size, other) for other in larger), default=size)

    return set(map(one_chunk_of, costs.padded_sizes(shortest) & costs.padded_sizes(shortest + chunk)))


def _is_a_chunk(name: str) -> bool:
    return "chunk" in name.lower()


def _powers(top: int) -> list[int]:
    return [1 << power for power in range(top.bit_length())]


def _at_and_just_below(sizes: Iterable[int]) -> Iterator[int]:
    return (length for size in sizes for length in (size - 1, size) if length > 0)


def _beyond_numbers(runs: Runs) -> Iterator[int]:
    """Yields lengths past the model's integer constants, which may be thresholds, unless the ladder covers them."""
    numbers = sorted(number for number in runs.numbers.others if _ON_THE_LADDER < number <= _LONGEST_NUMBER)
    beyond = [number for number in numbers if number & (number - 1) or _CHUNKS * number > _USUAL_TOP]
    return (length for number in beyond[-_MOST_NUMBERS:] for length in (number + 1, _CHUNKS * number + 1))


def _longest_traced(analysis: Analysis, costs: "_Costs", windows: dict[int, str], period: int) -> int | None:
    """Returns the longest length above the given one at which a trace is affordable, if there is one."""
    assert analysis.timing is not None
    given = costs.loaded_model.length
    widest = max(analysis.timing.fields[end.layer].rf or 0 for end in analysis.reported)
    wanted = max(_CHUNKS * max(windows, default=0) + 1, 2 * given + 1 if 2 * widest > given else 0)
    # A scan runs the same operators on one chunk as on several, and what it carries over may be too faint to measure.
    chunks = [size for size, name in windows.items() if _is_a_chunk(name) and given < 2 * size]
    past_a_chunk = {min((path for path in costs.paths if path > _CHUNKS * size), default=0) for size in chunks}
    for length, path in sorted(costs.paths.items(), reverse=True):
        candidate = aligned(length, given, period)
        allowed = inf if length in past_a_chunk else _TRACED_PER_WINDOW if length <= wanted else _TRACED
        if length > given and path.operators * length / hop_of(analysis) <= allowed and costs.is_taken(candidate):
            return candidate
    return None


class _Costs:
    """Estimates the work of a forward pass from the lengths that have already been run."""

    def __init__(self, loaded_model: LoadedModel, runs: Runs, given_length: int) -> None:
        self.loaded_model, self._runs = loaded_model, runs
        self.paths: dict[int, Path] = {}
        self.measured(loaded_model.length)
        self.given = self.estimated(self.measured(given_length))
        """The work of the user's own call. The figures may have needed a longer one."""

    def is_taken(self, length: int) -> bool:
        """Whether the model runs at this length."""
        return isinstance(self._runs.path(self.loaded_model.at(length)), Path)

    def padded_sizes(self, length: int) -> set[int]:
        """Returns the sizes to which the model pads an input of this length."""
        path = self._runs.path(self.loaded_model.at(length))
        return {after for before, after in path.padded_sizes if before == length} if isinstance(path, Path) else set()

    def measured(self, length: int) -> int:
        """Runs the model at this length, records its path, and returns the length."""
        if isinstance(path := self._runs.path(self.loaded_model.at(length)), Path):
            self.paths[length] = path
        return length

    def estimated(self, length: int, *, is_linear: bool = False) -> float:
        """Estimates the work at a length by interpolation. Extrapolates quadratically, as attention's cost grows.

        `is_linear` is for work in chunks, which rises in steps that a parabola would mistake for curvature.
        """
        lengths = sorted(self.paths)
        works = [self.paths[length].work for length in lengths]
        if not lengths or length <= lengths[-1]:
            above = bisect_left(lengths, length)
            if above == 0:
                return works[0] * length / lengths[0] if lengths else 0
            share = (length - lengths[above - 1]) / (lengths[above] - lengths[above - 1])
            return works[above - 1] + share * (works[above] - works[above - 1])
        if is_linear:
            return works[-1] * length / lengths[-1]
        halfway = bisect_left(lengths, lengths[-1] / 1.5) - 1
        if halfway < 1:
            return works[-1] * (length / lengths[-1]) ** 2
        slopes = [(works[at] - works[0]) / (lengths[at] - lengths[0]) for at in (halfway, -1)]
        curvature = max(0.0, (slopes[1] - slopes[0]) / (lengths[-1] - lengths[halfway]))
        return works[0] + (length - lengths[0]) * (max(0.0, slopes[1]) + curvature * (length - lengths[-1]))
