"""What a layer does along one axis. Every operation lowers to one of these steps.

A local step answers four questions, and the analysis asks nothing else of it:

- `sources(n)`: the input positions that output n reads, as if the axis had no ends;
- `cycle`: the pair (p, q) for which output n + p reads what output n does, q positions later;
- `needs(count)`: the shortest input that gives `count` outputs, which grows at 1 / `scale`;
- `copies(length)`: what outputs at the border read in place of padding.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor, gcd
from typing import Literal

PaddingMode = Literal["zeros", "replicate", "reflect", "circular"]
ResampleMode = Literal["nearest", "nearest-exact", "linear", "cubic", "area"]
Copies = Mapping[int, Sequence[int]]
HALF = Fraction(1, 2)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Window:
    """A sliding window over a padded axis. Negative padding crops; with kernel 1 it only pads or crops."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    mode: PaddingMode = "zeros"
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def cycle(self) -> tuple[int, int]:
        return 1, self.stride

    @property
    def scale(self) -> Fraction:
        return Fraction(1, self.stride)

    def sources(self, n: int) -> Sequence[int]:
        first = n * self.stride - self.before
        return range(first, first + self.span, self.dilation)

    def needs(self, count: int) -> int:
        start = (count - 1) * self.stride - self.before
        whole_window = start + self.span - self.after
        # In ceil mode the last window may hang over the end, if it starts inside the input.
        return max(whole_window - self.stride + 1, start + 1) if self.ceil_mode else whole_window

    def length(self, available: int) -> int:
        return (available - self.needs(1)) // self.stride + 1

    def copies(self, length: int) -> Copies:
        if self.mode == "zeros":
            return {}
        copied = {
            n: [self._original(source, length) for source in self.sources(n) if source < 0]
            for n in range(ceil_div(self.before, self.stride))
        }
        return {n: sources for n, sources in copied.items() if sources}

    def _original(self, source: int, length: int) -> int:
        """For a source in the padding on the left."""
        return {"circular": source % length, "reflect": -source, "replicate": 0}[self.mode]


SAME = Window()


@dataclass(frozen=True)
class Transposed:
    """A transposed convolution, with `before` and `after` outputs trimmed off and `extra` added back."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    extra: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def cycle(self) -> tuple[int, int]:
        return self.stride, 1

    @property
    def scale(self) -> Fraction:
        return Fraction(self.stride)

    def sources(self, n: int) -> Sequence[int]:
        place = n + self.before
        # A source counts if its distance, place - source * stride, is a multiple of the dilation.
        shared = gcd(self.stride, self.dilation)
        spacing, first = self.dilation // shared, ceil_div(place - self.span + 1, self.stride)
        one = place // shared * pow(self.stride // shared, -1, spacing)
        return range(0) if place % shared else range(first + (one - first) % spacing, place // self.stride + 1, spacing)

    def needs(self, count: int) -> int:
        return ceil_div(count - self.length(0), self.stride)

    def length(self, available: int) -> int:
        return (available - 1) * self.stride + self.span - self.before - self.after + self.extra

    def copies(self, length: int) -> Copies:
        return {}


@dataclass(frozen=True)
class Resample:
    """Interpolation to `scale` outputs per input. A tap whose weight is exactly 0 is not a source."""

    scale: Fraction
    mode: ResampleMode = "nearest"
    corner_pitch: Fraction | None = None
    """With aligned corners, the distance between outputs, which then is not 1 / scale."""

    @property
    def pitch(self) -> Fraction:
        return 1 / self.scale if self.corner_pitch is None else self.corner_pitch

    @property
    def cycle(self) -> tuple[int, int]:
        return self.pitch.denominator, self.pitch.numerator

    def sources(self, n: int) -> Sequence[int]:
        pitch = self.pitch
        if self.mode == "area":
            return range(floor(n * pitch), ceil((n + 1) * pitch))
        if self.mode == "nearest":
            return [floor(n * pitch)]
        if self.mode == "nearest-exact":
            return [floor((n + HALF) * pitch)]
        centre = (n + HALF) * pitch - HALF if self.corner_pitch is None else n * pitch
        outer = int(self.mode == "cubic" and centre.denominator > 1)
        return range(floor(centre) - outer, ceil(centre) + outer + 1)

    def needs(self, count: int) -> int:
        return ceil(count / self.scale)

    def length(self, available: int) -> int:
        return floor(available * self.scale)

    def copies(self, length: int) -> Copies:
        return {}


@dataclass(frozen=True)
class Gather:
    """Any other repeating pattern, written out: a mask, constant indices, a loop over steps."""

    phases: tuple[tuple[int, ...], ...]
    """The sources of outputs 0, 1, ... up to the first repeat."""
    advance: int
    fit: tuple[int, int] | None
    """A count of outputs and the shortest input that gives it; None if this step sets no length."""
    border: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Outputs that read more than the pattern says, each with those sources."""

    @property
    def cycle(self) -> tuple[int, int]:
        return len(self.phases), self.advance

    @property
    def scale(self) -> Fraction:
        return Fraction(len(self.phases), self.advance)

    def sources(self, n: int) -> Sequence[int]:
        turns, phase = divmod(n, len(self.phases))
        return [source + turns * self.advance for source in self.phases[phase]]

    def needs(self, count: int) -> int:
        assert self.fit is not None
        outputs, inputs = self.fit
        return inputs + ceil((count - outputs) / self.scale)

    def copies(self, length: int) -> Copies:
        return dict(self.border)


LocalStep = Window | Transposed | Resample | Gather


@dataclass(frozen=True)
class Scan:
    """Reads what `newest` reads, and every position before that."""

    newest: LocalStep = SAME
    learned: bool = True
    """Recurrence and attention can carry a detail from any distance; a running statistic cannot."""


@dataclass(frozen=True)
class Global:
    """Reads the whole axis. Unless it `keeps_positions`, its outputs have no place on the axis."""

    keeps_positions: bool
    learned: bool = False


@dataclass(frozen=True)
class Unknown:
    reason: str
    """Completes the sentence "rfcli cannot model this layer: ..."."""


Step = LocalStep | Scan | Global | Unknown


def local_part(step: Step) -> LocalStep | None:
    """The window that a step has besides its wider reach."""
    if isinstance(step, Scan):
        return step.newest
    if isinstance(step, Global):
        return SAME if step.keeps_positions else None
    return None if isinstance(step, Unknown) else step
