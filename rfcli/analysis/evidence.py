"""What further traces of a model, and runs of the model itself, have shown beyond its layer list."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfcli.network import Layer

if TYPE_CHECKING:
    from rfcli.analysis.run import Analysis

_SAFE_SHARE = 0.01


@dataclass(frozen=True)
class Variant:
    """The same model, traced another way."""

    analysis: "Analysis"
    when: str
    """Such as "at a length of 65"."""
    training: bool = False
    other_length: bool = False


@dataclass(frozen=True)
class Remark:
    """Something to say of a layer that the layer list may not have."""

    layer: Layer | None
    text: str = ""
    training: bool = False
    when: str = "with several rows in the batch"


@dataclass(frozen=True)
class SoftMask:
    layer: int
    fill: float
    score: float
    """The largest that was seen, at any scale of the input."""

    @property
    def is_safe(self) -> bool:
        return self.score < _SAFE_SHARE * abs(self.fill)


@dataclass(frozen=True)
class Witness:
    """An output of the running model that moved, though it should not have."""

    layer: int
    output: int | None
    """Its position in time; None where that is not the point."""
    input: int | None
    """The furthest position that moves it; None if the change was to another row of the batch."""
    change: float
    shape: tuple[int, ...]
    scale: float
    axis: int | None = None
    """Set if the output reads two places along this axis that lie further apart than its window."""


@dataclass(frozen=True)
class CrossCheck:
    runs: int
    witness: Witness | None = None
    obstacle: str | None = None
    """Why it proved nothing."""


@dataclass(frozen=True)
class Mismatch:
    """Where a streaming model first parts from the offline one."""

    chunk: int
    """Counted from 0."""
    samples: range
    """That chunk's."""
    output: int
    """The offline model's."""
    size: float
    """Of the largest difference."""
    scale: float
    """Of the largest offline output."""
    dies_out: int | None = None
    """The output from which on the two agree again."""
    module: str | None = None
    """The first of the same name whose output differs."""
    agreeing: tuple[str, ...] = ()
    """The modules that do not differ."""
    problem: str | None = None
    """What happened in place of a difference in values."""


@dataclass(frozen=True)
class StreamRun:
    """One way of cutting the signal into chunks, and how the streaming model did on it."""

    sizes: tuple[int, ...]
    """Of the chunks, in turn."""
    chunks: int = 0
    delay: int = 0
    """The outputs by which it is late."""
    warm_up: int = 0
    """The outputs at the start that differ, after the delay."""
    difference: float = 0
    """The largest after those."""
    mismatch: Mismatch | None = None
    refusal: str | None = None
    """What it raised on the first chunk."""


@dataclass(frozen=True)
class StreamCheck:
    name: str
    """Of the streaming model."""
    length: int
    runs: tuple[StreamRun, ...]
    notes: tuple[str, ...] = ()

    @property
    def failed(self) -> StreamRun | None:
        return next((run for run in self.runs if run.mismatch), None)


@dataclass(frozen=True)
class Evidence:
    variants: tuple[Variant, ...] = ()
    row_mixing: Remark | None = None
    unknown: tuple[Remark, ...] = ()
    """What could not be modelled or run, with several rows or in training."""
    training_statistics: tuple[Layer, ...] = ()
    soft_masks: tuple[SoftMask, ...] = ()
    cross_check: CrossCheck | None = None
    stream: StreamCheck | None = None

    @property
    def witness(self) -> Witness | None:
        return self.cross_check.witness if self.cross_check else None

    def has_unbounded_leak(self, layer: int) -> bool:
        """Whether it shows a leak at this reported layer that no budget covers."""
        runs_ahead = self.witness is not None and self.witness.layer == layer and self.witness.axis is None
        return runs_ahead or self.row_mixing is not None or not all(mask.is_safe for mask in self.soft_masks)


NO_EVIDENCE = Evidence()
