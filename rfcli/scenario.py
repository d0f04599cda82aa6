"""A scenario is one way to call a model. The gate judges a list of them."""

from dataclasses import dataclass
from enum import StrEnum


class Padding(StrEnum):
    """How the rows of the batch are padded, as expressed by the masks, the lengths and the tokens."""

    NONE = "none"
    RIGHT = "right"
    """Padded on the right, with the longest row first."""
    UNSORTED = "unsorted"
    """Padded on the right, with a short row first."""
    LEFT = "left"
    EXAMPLE = "example"
    """Padded as in the user's example inputs."""
    FLAGS_OFF = "flags off"
    """Not padded, and the flag inputs other than padding masks are set to zero."""


_PADDING_WORDS = {
    Padding.RIGHT: "with padding on the right",
    Padding.UNSORTED: "with rows of unsorted lengths",
    Padding.LEFT: "with padding on the left",
    Padding.EXAMPLE: "with the example's padding",
    Padding.FLAGS_OFF: "with its flags off",
}


@dataclass(frozen=True)
class Scenario:
    """How a call differs from the one that the user gave.

    >>> Scenario(length=61, training=True).when
    'in training mode, at a length of 61'
    """

    length: int | None = None
    rows: int | None = None
    padding: Padding = Padding.NONE
    padding_token: int = 0
    training: bool = False
    """Whether the model runs in training mode, with gradients enabled."""
    seed: int = 0
    """The seed for the model's own random numbers."""
    earlier_length: int | None = None
    """If set, the model has been called once before, at this length."""
    device: str | None = None
    """If set, the model's tensors report this device type."""
    size: tuple[int, ...] | None = None
    """The size along each axis, for a question that is about all of them."""
    has_free_borders: bool = False
    """Whether the float flags or the separator tokens that mark the segments vary, so that none may be read early."""
    has_autocast: bool = False
    """Whether the model, on a GPU, is told that autocast is on, and that a dtype which it tests is half precision."""

    @property
    def is_padded(self) -> bool:
        return self.padding not in (Padding.NONE, Padding.FLAGS_OFF)

    @property
    def when(self) -> str:
        """The scenario as a phrase for a finding; empty for the call that the user gave."""
        parts = (
            self.training and "in training mode",
            self.device and ("on a GPU" if self.device == "cuda" else "on a CPU"),
            self.has_autocast and "under autocast",
            self.earlier_length and "in a second call",
            self.length and f"at a length of {self.length}",
            self.size and f"at a size of {'×'.join(map(str, self.size))}",
            self.rows and f"with {self.rows} row{'s' * (self.rows > 1)} in the batch",
            _PADDING_WORDS.get(self.padding),
            self.has_free_borders and "with the borders anywhere",
            self.seed and "on another random draw",
        )
        return ", ".join(part for part in parts if part)


GIVEN = Scenario()
