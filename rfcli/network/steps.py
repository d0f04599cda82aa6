"""What a layer does along one axis. Every operation becomes one of these steps.

Code outside this package uses the methods of `Step` and `LocalStep`. Only code that fits, changes or describes a step
needs to know its class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction
from math import ceil, floor, gcd
from typing import Literal

from rfcli.network.counts import ceil_div

PaddingMode = Literal["zeros", "replicate", "reflect", "circular"]
ResampleMode = Literal["nearest", "nearest-exact", "linear", "cubic", "area"]
Copies = Mapping[int, Sequence[int]]
HALF = Fraction(1, 2)


class Reach(IntEnum):
    """How far an output reads: its window only, also all earlier steps, the whole axis, or unknown."""

    LOCAL = 0
    PAST = 1
    GLOBAL = 2
    UNKNOWN = 3

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def extent(self) -> str:
        """A phrase for what an output with this reach reads."""
        return ("only its window", "all earlier steps", "the whole axis", "what cannot be told")[self]


class Step:
    """How the outputs of a layer depend on the positions of one input, along one axis."""

    reach = Reach.LOCAL

    @property
    def local(self) -> "LocalStep | None":
        """The step's local window, apart from any wider reach; None if its outputs have no position on the axis."""
        return None

    @property
    def kernel_size(self) -> int:
        return 1

    @property
    def slides(self) -> bool:
        """Whether the step runs a window or a scan along the axis."""
        return self.kernel_size > 1 or self.reach == Reach.PAST

    @property
    def is_learned(self) -> bool:
        """Whether the step is a recurrence or attention, which, unlike a statistic, carry details any distance."""
        return False

    @property
    def unknown_because(self) -> str | None:
        return None

    def with_local(self, change: "Callable[[LocalStep], LocalStep]") -> "Step":
        """Returns the step with `change` applied to its local window, if it has one of its own."""
        return self


class LocalStep(Step, ABC):
    """A step in which each output reads a finite set of positions, in a periodic pattern."""

    @property
    @abstractmethod
    def cycle(self) -> tuple[int, int]:
        """The pair (p, q) for which output n + p reads what output n does, q positions later."""

    @abstractmethod
    def sources(self, n: int) -> Sequence[int]:
        """Returns the input positions that output n reads, as if the axis had no ends."""

    @abstractmethod
    def needs(self, count: int) -> int:
        """Returns the shortest input length that yields `count` outputs."""

    def length(self, available: int) -> int | None:
        """Returns the number of outputs for an input of this length; None if the step does not define it."""
        return None

    def copies(self, length: int) -> Copies:
        """Returns, for each border output, the input positions that it reads in place of padding."""
        return {}

    @property
    def first_reader(self) -> int:
        """The first output that reads anything. Earlier outputs are constant."""
        return 0

    @property
    def repeats(self) -> bool:
        """Whether the pattern would continue along a longer axis. If not, the step holds at one size only."""
        return True

    @property
    def local(self) -> "LocalStep":
        return self

    @property
    def rate(self) -> Fraction:
        """The number of outputs per input position."""
        return Fraction(*self.cycle)

    @property
    def sets_length(self) -> bool:
        """Whether the input's length determines the output's, so that `needs` is defined."""
        return True

    @property
    def upsamples(self) -> bool:
        return self.rate > 1

    @property
    def padding_mode(self) -> PaddingMode:
        return "zeros"

    @property
    def shortest_input(self) -> int:
        """The shortest input that reflect or circular padding can be copied from."""
        return 0

    @property
    def crops(self) -> tuple[Fraction, Fraction]:
        """The amounts cropped off the start and off the end, in input positions."""
        return Fraction(0), Fraction(0)

    @property
    def depends_on_the_ends(self) -> str | None:
        """Why the step gives another result on a piece of the axis than on all of it; None if it does not."""
        return None

    def is_a_roll(self, length: int) -> bool:
        """Whether the step treats its ends apart only in that it reads on around an axis of this length."""
        return False

    def with_less_crop(self, by: Fraction) -> "LocalStep":
        """Returns the step with `by` fewer positions cropped off the end. Each output's sources stay the same."""
        return self

    def zero_filled(self) -> "LocalStep":
        """Returns the step with zeros at the border in place of copies."""
        return self

    def with_local(self, change: "Callable[[LocalStep], LocalStep]") -> Step:
        return change(self)


class Kernel(LocalStep):
    """The base class of `Window` and `Transposed`."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def kernel_size(self) -> int:
        return self.kernel

    @property
    def span(self) -> int:
        """The distance that the dilated kernel covers, from its first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window(Kernel):
    """A sliding window over a padded axis. Negative padding crops; with kernel 1 it only pads or crops.

    >>> causal = Window(kernel=3, before=2)
    >>> list(causal.sources(5)), causal.needs(10)
    ([3, 4, 5], 10)
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    mode: PaddingMode = "zeros"
    ceil_mode: bool = False

    @property
    def cycle(self) -> tuple[int, int]:
        return 1, self.stride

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
        """Returns the input position that a position in the left padding is a copy of."""
        return {"circular": source % length, "reflect": -source, "replicate": 0}[self.mode]

    @property
    def padding_mode(self) -> PaddingMode:
        return self.mode

    @property
    def shortest_input(self) -> int:
        return max(self.before, self.after) + (self.mode == "reflect") if self.mode in ("reflect", "circular") else 0

    @property
    def crops(self) -> tuple[Fraction, Fraction]:
        return Fraction(max(0, -self.before)), Fraction(max(0, -self.after))

    @property
    def depends_on_the_ends(self) -> str | None:
        wraps = self.mode == "circular" and max(self.before, self.after) > 0
        return "wraps around to the other end of the input" if wraps else None

    def with_less_crop(self, by: Fraction) -> "Window":
        return replace(self, after=self.after + ceil(by))

    def zero_filled(self) -> "Window":
        return replace(self, mode="zeros")


SAME = Window()


@dataclass(frozen=True)
class Transposed(Kernel):
    """A transposed convolution, with `before` and `after` outputs trimmed off and `extra` added back.

    >>> up = Transposed(kernel=4, stride=2)
    >>> [list(up.sources(n)) for n in (4, 5, 6)], up.length(10)
    ([[1, 2], [1, 2], [2, 3]], 22)
    """

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    extra: int = 0

    @property
    def cycle(self) -> tuple[int, int]:
        return self.stride, 1

    def sources(self, n: int) -> Sequence[int]:
        position = n + self.before
        # A source counts if its distance, position - source * stride, is a multiple of the dilation.
        shared = gcd(self.stride, self.dilation)
        spacing, first = self.dilation // shared, ceil_div(position - self.span + 1, self.stride)
        solution = position // shared * pow(self.stride // shared, -1, spacing)
        return (
            range(0)
            if position % shared
            else range(first + (solution - first) % spacing, position // self.stride + 1, spacing)
        )

    def needs(self, count: int) -> int:
        return ceil_div(count - self.length(0), self.stride)

    def length(self, available: int) -> int:
        return (available - 1) * self.stride + self.span - self.before - self.after + self.extra

    @property
    def upsamples(self) -> bool:
        return True

    @property
    def crops(self) -> tuple[Fraction, Fraction]:
        return Fraction(max(0, self.before), self.stride), Fraction(max(0, self.after), self.stride)

    def with_less_crop(self, by: Fraction) -> "Transposed":
        return replace(self, after=self.after - ceil(by * self.stride))


@dataclass(frozen=True)
class Resample(LocalStep):
    """Interpolation to `scale` outputs per input. A tap whose weight is exactly 0 is not a source."""

    scale: Fraction
    mode: ResampleMode = "nearest"
    corner_pitch: Fraction | None = None
    """With aligned corners, the distance between outputs, which then is not 1 / scale."""

    @property
    def pitch(self) -> Fraction:
        """The distance between neighbouring outputs, in input positions."""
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

    @property
    def rate(self) -> Fraction:
        return self.scale

    @property
    def upsamples(self) -> bool:
        return True

    @property
    def padding_mode(self) -> PaddingMode:
        return "replicate"

    @property
    def depends_on_the_ends(self) -> str | None:
        return "aligns its corners, so its taps depend on the input's size" if self.corner_pitch else None


@dataclass(frozen=True)
class Gather(LocalStep):
    """Any other repeating pattern as an explicit table, such as that of a mask, constant indices or a loop.

    >>> pairs = Gather(phases=((0, 1), (0, 1)), advance=2, fit=(2, 2))
    >>> [list(pairs.sources(n)) for n in range(4)]
    [[0, 1], [0, 1], [2, 3], [2, 3]]
    """

    phases: tuple[tuple[int, ...], ...]
    """The sources of outputs 0, 1, ... up to the first repeat."""
    advance: int
    fit: tuple[int, int] | None
    """A number of outputs and the shortest input that yields it; None if the step does not determine the length."""
    border: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The outputs that read more than the pattern says, each with its additional sources."""
    blank: int = 0
    """The number of outputs at the start that read nothing."""

    @property
    def first_reader(self) -> int:
        return self.blank

    @property
    def cycle(self) -> tuple[int, int]:
        return len(self.phases), self.advance

    def sources(self, n: int) -> Sequence[int]:
        periods, phase = divmod(n, len(self.phases))
        sources = self.phases[phase]
        return [source + periods * self.advance for source in sources] if periods else sources

    def needs(self, count: int) -> int:
        assert self.fit is not None
        outputs, inputs = self.fit
        return inputs + ceil((count - outputs) / self.rate)

    def copies(self, length: int) -> Copies:
        return dict(self.border)

    @property
    def sets_length(self) -> bool:
        return self.fit is not None

    @property
    def crops(self) -> tuple[Fraction, Fraction]:
        """The crops at the start and the end. The latter is the least that an output waits past its last source."""
        waits = (self.needs(n + 1) - 1 - max(phase) for n, phase in enumerate(self.phases) if phase and self.fit)
        return Fraction(max(0, min(self.phases[0], default=0))), Fraction(max(0, min(waits, default=0)))

    @property
    def depends_on_the_ends(self) -> str | None:
        return "treats the ends of its input apart, as a roll does" if self.border or self.blank else None

    def is_a_roll(self, length: int) -> bool:
        wrapped = ({source % length for source in self.sources(n)}.issuperset(read) for n, read in self.border)
        return bool(self.border) and not self.blank and all(wrapped)

    def with_less_crop(self, by: Fraction) -> "Gather":
        return replace(self, fit=self.fit and (self.fit[0], self.fit[1] - ceil(by)))

    def zero_filled(self) -> "Gather":
        return replace(self, border=())


@dataclass(frozen=True)
class Listed(Gather):
    """A table without a pattern. Its one period is the whole axis."""

    @property
    def repeats(self) -> bool:
        return False

    @property
    def depends_on_the_ends(self) -> str:
        return "follows no repeating pattern"


@dataclass(frozen=True)
class Scan(Step):
    """Reads what `newest` reads, and every position before that."""

    newest: LocalStep = SAME
    learned: bool = True
    reach = Reach.PAST

    @property
    def local(self) -> LocalStep:
        return self.newest

    @property
    def is_learned(self) -> bool:
        return self.learned

    def with_local(self, change: Callable[[LocalStep], LocalStep]) -> Step:
        return replace(self, newest=change(self.newest))


@dataclass(frozen=True)
class Global(Step):
    """Reads the whole axis. Unless `keeps_positions` is set, its outputs have no position on the axis."""

    keeps_positions: bool
    learned: bool = False
    reach = Reach.GLOBAL

    @property
    def local(self) -> LocalStep | None:
        return SAME if self.keeps_positions else None

    @property
    def is_learned(self) -> bool:
        return self.learned


@dataclass(frozen=True)
class Unknown(Step):
    """An operation that rfcli cannot model, so that its outputs may read anything."""

    reason: str
    """Completes the sentence "rfcli cannot model this layer: ..."."""
    reach = Reach.UNKNOWN

    @property
    def unknown_because(self) -> str:
        return self.reason


@dataclass(frozen=True)
class NoPattern(Unknown):
    """A dependency map to which the tracer could fit no step. A retrace with another `Fitting` may find one."""

    reason: str = "the positions that its outputs read follow no repeating pattern at this input size"


@dataclass(frozen=True)
class Contradicted(Unknown):
    """A step whose trace the cross-check has shown to be wrong."""

    reason: str = "the running model contradicts the trace"
