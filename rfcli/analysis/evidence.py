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
class Evidence:
    variants: tuple[Variant, ...] = ()
    row_mixing: Remark | None = None
    unknown: tuple[Remark, ...] = ()
    """What could not be modelled or run, with several rows or in training."""
    training_statistics: tuple[Layer, ...] = ()
    soft_masks: tuple[SoftMask, ...] = ()
    cross_check: CrossCheck | None = None

    @property
    def witness(self) -> Witness | None:
        return self.cross_check.witness if self.cross_check else None

    def has_unbounded_leak(self, layer: int) -> bool:
        """Whether it shows a leak at this reported layer that no budget covers."""
        runs_ahead = self.witness is not None and self.witness.layer == layer and self.witness.axis is None
        return runs_ahead or self.row_mixing is not None or not all(mask.is_safe for mask in self.soft_masks)


NO_EVIDENCE = Evidence()
