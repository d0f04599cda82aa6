"""A model's inputs: their shapes, the meaning of their dimensions, and their element types."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import torch
from torch import nn

from rfcli.errors import RfcliError, listing
from rfcli.frontends.pytorch.options import TraceOptions
from rfcli.network import TIME

_AXES = {"T": TIME, "D": "depth", "H": "height", "W": "width"}
_NAMES = {"N": "batch"} | _AXES
_LAYOUT_BY_RANK = {1: "T", 2: "NT", 3: "NCT", 4: "NCHW", 5: "NCDHW"}
_GUESSED_SIZE = {1: (1920,), 2: (224, 224), 3: (32, 32, 32)}
"""1920 is a multiple of the usual hops, such as 128, 160, 320 and 480."""
_GUESSED_STEPS = 128
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    layout: str
    dtype: torch.dtype | None = None
    """None for the model's own floating-point type."""
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Per channel: how a stock model's images are normalised."""
    is_length: bool = False
    """It tells how long each row of the signal is."""
    vocabulary: int | None = None
    """The entries of the embedding that it is looked up in."""

    @property
    def axis_dims(self) -> list[int]:
        return [dim for dim, letter in enumerate(self.layout) if letter in _AXES]

    @property
    def axes(self) -> dict[str, int]:
        return {_AXES[self.layout[dim]]: self.shape[dim] for dim in self.axis_dims}

    @property
    def batch(self) -> int | None:
        return self.shape[self.layout.index("N")] if "N" in self.layout else None

    def dim_of(self, name: str) -> int | None:
        """Gives the dimension of an axis, or of the "batch"."""
        return next((dim for dim, letter in enumerate(self.layout) if _NAMES.get(letter) == name), None)

    def resized(self, lengths: Mapping[str, int]) -> "Input":
        """Gives the input with other lengths, which go by the names of the axes, and "batch"."""
        return replace(
            self, shape=tuple(lengths.get(_NAMES.get(own, ""), n) for n, own in zip(self.shape, self.layout))
        )

    def sample(self, model: nn.Module, generator: torch.Generator, scale: float = 1) -> torch.Tensor:
        """Draws seeded noise, or tokens. The middle of a vocabulary has no token that a padding mask hides."""
        weight = next((own for own in chain(model.parameters(), model.buffers()) if own.is_floating_point()), None)
        device = torch.device("cpu") if weight is None else weight.device
        dtype = self.dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        if device.type == "meta":
            return torch.ones(self.shape, dtype=dtype, device=device)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(self.shape, generator=generator, dtype=dtype).mul_(scale).to(device)
        low, high = (self.vocabulary // 4, self.vocabulary * 3 // 4 + 1) if self.vocabulary else (1, 2)
        return torch.randint(low, high, self.shape, generator=generator).to(device, dtype)

    def __str__(self) -> str:
        return f"{','.join(map(str, self.shape))} ({self.layout})"


def inputs_from(options: TraceOptions, default: Input | None) -> list[Input]:
    """Describes the inputs. `default` stands in for a missing --shape, and lends its layout to one of its rank."""
    shapes = options.shape or ((default.shape,) if default else ())
    if max(len(options.layout), len(options.dtype)) > len(shapes):
        raise RfcliError("give one --shape for each --layout and each --dtype")
    inputs = []
    for shape, layout, dtype in zip_longest(shapes, options.layout, options.dtype):
        fitting = default.layout if default and len(default.shape) == len(shape) else _LAYOUT_BY_RANK.get(len(shape))
        inputs.append(
            Input(
                shape,
                _checked_layout(layout or fitting, shape),
                _dtype(dtype),
                default.mean_and_std if default else None,
            )
        )
    main, *others = inputs
    if not main.axes:
        raise RfcliError(f"--layout {main.layout} names no axis; the first input needs a T, D, H or W")
    for index, other in enumerate(others, 1):
        whole_numbers = other.dtype in (torch.int16, torch.int32, torch.int64)
        inputs[index] = replace(other, is_length=other.layout == "N" and whole_numbers and TIME in main.axes)
        if other.axes and other.axes != main.axes:
            raise RfcliError(
                f"the inputs {main} and {other} differ in their axes. If the later one is no part of the signal, "
                f"such as a speaker embedding, give it a --layout of only N and C"
            )
    return inputs


def _checked_layout(layout: str | None, shape: tuple[int, ...]) -> str:
    if layout is None:
        raise RfcliError(f"a shape of {len(shape)} dimensions needs a --layout")
    if unknown := sorted(set(layout) - {"N", "C", *_AXES}):
        raise RfcliError(f"--layout {layout}: {listing(unknown)} is none of N (batch), C (channel), T (time), D, H, W")
    if len(layout) != len(shape):
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {len(shape)} dimensions")
    if repeated := [letter for letter in "NTDHW" if layout.count(letter) > 1]:
        raise RfcliError(f"--layout {layout} has {repeated[0]} twice")
    return layout


def _dtype(name: str | None) -> torch.dtype | None:
    dtype = getattr(torch, name.lower().removeprefix("torch."), None) if name else None
    if name and not isinstance(dtype, torch.dtype):
        raise RfcliError(f"--dtype {name} is no PyTorch element type; try float32, int64 or bool")
    return dtype


def guessed_input(model: nn.Module, layout: str | None) -> tuple[Input, str] | None:
    """Guesses the input from the first layer, and names that layer. A Linear does not say where time is."""
    for name, layer in model.named_modules():
        if isinstance(layer, _CONVOLUTIONS) and layer.in_channels:
            size = _GUESSED_SIZE[len(layer.kernel_size)]
            guess = Input((1, layer.in_channels, *size), _LAYOUT_BY_RANK[len(size) + 2])
        elif isinstance(layer, nn.Embedding):
            guess = Input((1, _GUESSED_STEPS), "NT")
        elif isinstance(layer, nn.RNNBase):
            leading = (1, _GUESSED_STEPS) if layer.batch_first else (_GUESSED_STEPS, 1)
            guess = Input((*leading, layer.input_size), "NTC" if layer.batch_first else "TNC")
        elif isinstance(layer, nn.Linear | nn.MultiheadAttention):
            return None
        else:
            continue
        return (guess, name or type(layer).__name__) if layout is None or len(layout) == len(guess.shape) else None
    return None


def other_layout(given: Input) -> str:
    """Words a hint for when the first layer takes the time axis for its features."""
    swapped = given.layout.translate(str.maketrans("CT", "TC"))
    if swapped == given.layout or "C" not in given.layout:
        return ""
    return f"If time is dimension {swapped.index('T')} of the input, add --layout {swapped}."
