"""One input of a model: its shape, the meaning of its dimensions, and the values that it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain

import torch
from torch import nn

from rfcli.network import TIME

AXES = {"T": TIME, "F": "frequency", "D": "depth", "H": "height", "W": "width"}
_NAMES = {"N": "batch"} | AXES


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    layout: str
    dtype: torch.dtype | None = None
    """None for the model's own floating-point type."""
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and standard deviation per channel with which a stock model's images are normalised."""
    is_length: bool = False
    """Whether the input holds the length of each row of the signal."""
    vocabulary: int | None = None
    """For token ids, the size of the embedding table that they index."""
    name: str | None = None
    """The name of the input's parameter in `forward`."""
    example: torch.Tensor | None = field(default=None, compare=False)
    is_given_mask: bool = False
    """Whether the input is a constant that always holds its example, such as an attention mask that is passed in."""
    counts_steps: bool = False
    """Whether the input holds the positions 0, 1, 2, ... along time."""
    is_float_mask: bool = False
    """Whether the input is a float padding mask: ones and zeros, or zeros and a fill that is added to the scores."""
    real_flag: int | None = None
    """For a padding mask, its value at the steps that are not padding."""
    role_is_guessed: bool = False
    """Whether neither --layout nor a default says if the input is part of the signal."""
    is_separate: bool = False
    """Whether the input is judged by itself. If not, one with axes counts as further channels of the first input."""
    rates: tuple[tuple[str, Fraction], ...] | None = None
    """By axis, its positions for each one of the first input. None if it has the same axes."""
    option_name: str | None = None
    """The name by which an option gives the input a rule of its own, as in --max-lookahead NAME=-1."""
    is_free: bool = False
    """Whether that rule is `any`."""

    @property
    def rate(self) -> Fraction:
        """The number of its steps in time for each step of the first input."""
        return dict(self.rates or ()).get(TIME, Fraction(1))

    @property
    def is_signal(self) -> bool:
        """Whether the input has positions whose values a rule can forbid to read. A padding mask has none."""
        return bool(self.axes) and not (self.is_constant or self.is_padding_mask)

    @property
    def real_flag_by_name(self) -> int:
        """The value that a padding mask of this name usually has at the real steps."""
        return int("pad" not in (self.name or "").lower())

    @property
    def is_constant(self) -> bool:
        return self.is_length or self.is_given_mask or self.counts_steps

    @property
    def is_whole(self) -> bool:
        """Whether the input holds integers or booleans."""
        return self.dtype is not None and not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def holds_flags(self) -> bool:
        """Whether the input has a flag or an integer per position, as a padding mask does, and not token ids."""
        return (self.is_whole or self.is_float_mask) and bool(self.axes) and not (self.vocabulary or self.is_constant)

    @property
    def fill(self) -> float | None:
        """For a mask that is added to the attention scores, its value at the padding."""
        if not self.is_float_mask or self.example is None or self.example.max() > 0:
            return None
        return float(self.example.min()) or -torch.inf

    @property
    def _is_noise(self) -> bool:
        return not (self.is_whole or self.is_given_mask or self.is_float_mask)

    @property
    def is_padding_mask(self) -> bool:
        """Whether the input holds flags, and its name says that they mark the padding."""
        return self.holds_flags and any(word in (self.name or "").lower() for word in ("mask", "pad"))

    @property
    def axis_dims(self) -> list[int]:
        return [dim for dim, letter in enumerate(self.layout) if letter in AXES]

    @property
    def axes(self) -> dict[str, int]:
        """The length of each axis, by name. Batch and channel dimensions are not axes."""
        return {AXES[self.layout[dim]]: self.shape[dim] for dim in self.axis_dims}

    @property
    def batch(self) -> int | None:
        return self.shape[self.layout.index("N")] if "N" in self.layout else None

    def holding(self, value: float) -> "Input":
        """Returns the input as a constant that has this value everywhere."""
        example = torch.full(self.shape, value, dtype=self.dtype)
        return replace(self, example=example, is_given_mask=True, is_length=False, is_float_mask=False, real_flag=None)

    def hiding_nothing(self) -> "Input":
        """Returns a padding mask as a constant in which every step is real, and any other input as it is."""
        return self.holding(self.real_flag_by_name if self.fill is None else 0) if self.is_padding_mask else self

    def title(self, number: int) -> str:
        """Returns the name for messages. `number` counts the inputs from 1."""
        return f"`{self.name}`" if self.name else f"input {number}"

    def dim_of(self, name: str) -> int | None:
        """Returns the dimension of the named axis, or of "batch"; None if the input lacks it."""
        return next((dim for dim, letter in enumerate(self.layout) if _NAMES.get(letter) == name), None)

    def resized(self, lengths: Mapping[str, int]) -> "Input":
        """Returns the copy that goes with a first input of these lengths. The keys are axis names, or "batch"."""
        if self.rates is not None:
            rates = dict(self.rates) | {"batch": Fraction(1)}
            lengths = {name: max(1, int(length * rates[name])) for name, length in lengths.items() if name in rates}
        return replace(
            self, shape=tuple(lengths.get(_NAMES.get(letter, ""), n) for n, letter in zip(self.shape, self.layout))
        )

    def sample(self, model: nn.Module, generator: torch.Generator, scale: float = 1) -> torch.Tensor:
        """Draws seeded values. Tokens come from the middle of the vocabulary, which has no padding token."""
        weight = next(
            (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()), None
        )
        device = torch.device("cpu") if weight is None else weight.device
        dtype = self.dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        if device.type == "meta" and not self._is_noise:
            device = torch.device("cpu")
        if device.type == "meta":
            return torch.ones(self.shape, dtype=dtype, device=device)
        if self.counts_steps:
            steps = torch.arange(self.axes[TIME]).reshape([-1 if letter == "T" else 1 for letter in self.layout])
            return steps.expand(self.shape).to(device, dtype, copy=True)
        if (values := self._from_example(generator)) is not None:
            return (values * scale if self._is_noise else values).to(device, dtype)
        if self._is_noise:
            return torch.randn(self.shape, generator=generator, dtype=dtype).mul_(scale).to(device)
        low, high = (self.vocabulary // 4, self.vocabulary * 3 // 4 + 1) if self.vocabulary else (1, 2)
        return torch.randint(low, high, self.shape, generator=generator).to(device, dtype)

    def _from_example(self, generator: torch.Generator) -> torch.Tensor | None:
        """Returns values from the example, which the model is known to accept; None if they would show nothing."""
        example = self.example
        if example is None or example.is_meta or (self.vocabulary and not self.is_given_mask):
            return None
        example = example.detach().cpu()
        if self._is_noise:
            if not example.any() or (self.axes and (example == example.flatten()[0]).all()):
                return None
            if generator.initial_seed():
                return example.flatten()[torch.randint(example.numel(), self.shape, generator=generator)]
        for dim, (size, letter) in enumerate(zip(self.shape, self.layout)):
            # A mask cannot be made longer by repeating it. Left short, it makes the model refuse that length.
            size = min(size, example.shape[dim]) if self.is_given_mask and letter != "N" else size
            example = example.index_select(dim, torch.arange(size) % example.shape[dim])
        return example.clone()

    def __str__(self) -> str:
        return f"{','.join(map(str, self.shape))} ({self.layout})"


def other_layout(given: Input) -> str:
    """Returns a hint to swap C and T in --layout, for when the first layer takes time for its features."""
    swapped = given.layout.translate(str.maketrans("CT", "TC"))
    if swapped == given.layout or "C" not in given.layout:
        return ""
    return f"If time is dimension {swapped.index('T')} of the input, add --layout {swapped}."
