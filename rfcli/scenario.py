"""A scenario is one way to call a model. The gate judges a list of them."""

from dataclasses import dataclass
from enum import StrEnum


class Padding(StrEnum):
    """What the masks, the lengths and the tokens say about the rows of the batch."""

    NONE = "none"
    RIGHT = "right"
    """The longest row comes first."""
    UNSORTED = "unsorted"
    """On the right too, but a short row comes first."""
    LEFT = "left"
    EXAMPLE = "example"
    """As in the user's example inputs."""
    FLAGS_OFF = "flags off"
    """No padding, and zeros in the flags that are no padding mask."""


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
    """Gradients are on too."""
    seed: int = 0
    """Of the model's own random draws."""
    earlier_length: int | None = None
    """If set, the model has been called once before, at this length."""
    device: str | None = None
    """If set, the model is told that its tensors lie on this type of device."""

    @property
    def when(self) -> str:
        """Words it for a finding; empty for the given call."""
        parts = (
            self.training and "in training mode",
            self.device and ("on a GPU" if self.device == "cuda" else "on a CPU"),
            self.earlier_length and "in a second call",
            self.length and f"at a length of {self.length}",
            self.rows and f"with {self.rows} row{'s' * (self.rows > 1)} in the batch",
            _PADDING_WORDS.get(self.padding),
            self.seed and "on another random draw",
        )
        return ", ".join(part for part in parts if part)


GIVEN = Scenario()
