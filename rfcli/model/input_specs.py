"""Works out a model's inputs from the options, from example tensors, or from its first layer."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from rfcli.errors import RfcliError, listing, suggest
from rfcli.model.inputs import AXES, Input
from rfcli.model.loaded_model import Arguments, Slot
from rfcli.model.methods import signature_of
from rfcli.model.operators import map_only
from rfcli.model.options import Examples, PerInput, TraceOptions
from rfcli.model.signals import related
from rfcli.network import TIME

T = TypeVar("T")
_LAYOUT_BY_RANK = {1: "T", 2: "NT", 3: "NCT", 4: "NCHW", 5: "NCDHW"}
_GUESSED_SIZE = {1: (1920,), 2: (224, 224), 3: (32, 32, 32)}
"""1920 is a multiple of the usual hops, such as 128, 160, 320 and 480."""
_GUESSED_STEPS = 128
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_DTYPE_BY_NAME = {r".*_ids|seq_idx|attention_mask|(.*_)?(lengths?|lens)": torch.int64, r".*padding_mask": torch.bool}


@dataclass(frozen=True)
class _Given:
    """What is known about an input before its layout and dtype are decided."""

    name: str | None
    shape: tuple[int, ...]
    example: torch.Tensor | None = None
    default: Input | None = None


def described(
    model: nn.Module, options: TraceOptions, defaults: Sequence[Input]
) -> tuple[tuple[Input, ...], Arguments]:
    """Returns the model's inputs, and where each goes in the call. The first input is the signal.

    `defaults` replace a missing --shape, and supply the layout for a shape of the same rank.
    """
    positions = _positional_names(model, options.method)
    if options.examples:
        given, arguments = _from_examples(options.examples, positions)
        shapes = _by_input(options.shape, given, "--shape")
        given = [_reshaped(known, shape) if shape else known for known, shape in zip(given, shapes)]
    else:
        given, arguments = _from_shapes(options.shape, defaults, positions)
    arguments = replace(arguments, kwargs={**arguments.kwargs, **options.call_arg})
    _check_names(model, options.method, arguments)
    inputs: list[Input] = []
    layouts, dtypes = _by_input(options.layout, given, "--layout"), _by_input(options.dtype, given, "--dtype")
    for known_input, layout, dtype in zip(given, layouts, dtypes):
        inputs.append(_input(known_input, layout, dtype, inputs[0] if inputs else None))
    return related(_with_option_names(inputs, options)), arguments


def _with_option_names(inputs: list[Input], options: TraceOptions) -> list[Input]:
    """Marks the inputs that have a rule of their own. An option names one by its argument, or by its number."""
    for name in options.named:
        indices = [index for index, given in enumerate(inputs) if name in (given.name, str(index + 1))]
        if not indices:
            names = [given.name or str(number) for number, given in enumerate(inputs, 1)]
            hint = suggest(name, names, 1) or f" They are {listing(names)}."
            raise RfcliError(f"an option names {name}, which is none of the inputs.{hint}")
        for index in indices:
            if inputs[index].option_name:
                raise RfcliError(f"{name} and {inputs[index].option_name} are the same input; use one name for it")
            inputs[index] = replace(inputs[index], option_name=name, is_free=name in options.free)
    return inputs


def _forward_parameters(model: nn.Module, method: str | None) -> list[inspect.Parameter]:
    try:
        return list(signature_of(model, method).parameters.values())
    except ValueError:  # A traced TorchScript module has no signature.
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]


def _positional_names(model: nn.Module, method: str | None) -> Iterator[str | None]:
    yield from (
        parameter.name
        for parameter in _forward_parameters(model, method)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )
    while True:
        yield None


def _check_names(model: nn.Module, method: str | None, arguments: Arguments) -> None:
    parameters = _forward_parameters(model, method)
    names = [parameter.name for parameter in parameters]
    for name in () if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters) else arguments.kwargs:
        if name not in names:
            hint = suggest(name, names, 1) or f" It takes {listing(names)}."
            raise RfcliError(f"{type(model).__name__}.{method or 'forward'} takes no {name!r}.{hint}")


def _from_examples(examples: Examples, positions: Iterator[str | None]) -> tuple[list[_Given], Arguments]:
    given: list[_Given] = []

    def with_slots(name: str | None, value: Any) -> Any:
        def slot(tensor: torch.Tensor) -> Slot:
            if tensor.layout != torch.strided or tensor.is_nested:
                kind, how = ("nested", "pad its rows") if tensor.is_nested else ("sparse", "call .to_dense() on it")
                raise RfcliError(f"the example for {name or f'input {len(given) + 1}'} is a {kind} tensor; {how}")
            given.append(_Given(name, tuple(tensor.shape), tensor))
            return Slot(len(given) - 1)

        return map_only(torch.Tensor, slot, value)

    args = tuple(map(with_slots, positions, examples[0]))
    kwargs = {name: with_slots(name, value) for name, value in examples[1].items()}
    if not given:
        raise RfcliError("the example inputs hold no tensor")
    return given, Arguments(args, kwargs)


def _reshaped(given: _Given, shape: tuple[int, ...]) -> _Given:
    if len(shape) != len(given.shape):
        raise RfcliError(f"--shape has {len(shape)} dimensions, but the example input has {len(given.shape)}")
    return replace(given, shape=shape)


def _from_shapes(
    shapes: PerInput[tuple[int, ...]], defaults: Sequence[Input], positions: Iterator[str | None]
) -> tuple[list[_Given], Arguments]:
    by_name = {default.name: default for default in defaults}
    given, args, kwargs = [], [], {}
    for index, (name, shape) in enumerate(shapes or [(default.name, default.shape) for default in defaults]):
        default = by_name.get(name) if name else next(iter(defaults[index:]), None)
        name = name or (default.name if default else None)
        if name in kwargs:
            raise RfcliError(f"--shape is given twice for {name}")
        if name:
            kwargs[name] = Slot(index)
        else:
            args.append(Slot(index))
        given.append(_Given(name or next(positions), shape, default=default))
    # A stock model's further inputs follow the signal's size.
    sizes = dict(zip(defaults[0].layout, given[0].shape)) if defaults else {}
    for default in (default for default in defaults[1:] if default.name and default.name not in kwargs):
        shape = tuple(n if letter == "C" else sizes.get(letter, n) for letter, n in zip(default.layout, default.shape))
        kwargs[str(default.name)] = Slot(len(given))
        given.append(_Given(default.name, shape, default=default))
    return given, Arguments(tuple(args), kwargs)


def _by_input(values: PerInput[T], given: Sequence[_Given], option: str) -> list[T | None]:
    """Returns an option's value for each input, matched by name or by position; None where it has none."""
    names = [known.name for known in given]
    per_input: list[T | None] = [value for name, value in values if name is None]
    if len(per_input) > len(given):
        raise RfcliError(f"{option} is given {len(per_input)} times, for {len(given)} input{'s' * (len(given) > 1)}")
    per_input += [None] * (len(given) - len(per_input))
    for name, value in (pair for pair in values if pair[0]):
        if name not in names:
            hint = suggest(name or "", filter(None, names), 1) or f" Give it a shape: --shape {name}=SIZES"
            raise RfcliError(f"{option} names {name}, which is none of the inputs.{hint}")
        per_input[names.index(name)] = value
    return per_input


def _input(given: _Given, layout: str | None, dtype: str | None, main: Input | None) -> Input:
    """Decides an input's layout, dtype and role. `main` is the signal, or None if this input is the signal."""
    shape, default = given.shape, given.default
    bare = Input(shape, "", _dtype(dtype) or _usual_dtype(given), name=given.name, example=given.example)
    bare = replace(bare, role_is_guessed=layout is None and default is None)
    if main and layout is None and _is_attention_mask(given.example):
        last = "T" if shape[-1] == main.axes.get(TIME) else "C"
        leading = "N" * (len(shape) > 2 and shape[0] == main.batch)
        return replace(bare, layout=leading.ljust(len(shape) - 2, "C") + 2 * last, is_given_mask=True)
    if layout is None and default and len(default.shape) == len(shape):
        layout = default.layout
    layout = layout or (_layout_from_signal(main, given) if main else _LAYOUT_BY_RANK.get(len(shape)))
    described_input = replace(
        bare, layout=_checked_layout(layout, shape), mean_and_std=default.mean_and_std if default else None
    )
    if main is None:
        if not described_input.axes:
            raise RfcliError(
                f"--layout {described_input.layout} names no axis; the first input needs a T, F, D, H or W"
            )
        return described_input
    is_integer = described_input.dtype in (torch.int16, torch.int32, torch.int64)
    if described_input.name == "position_ids" and described_input.is_whole and "T" in described_input.layout:
        return replace(described_input, counts_steps=True)
    return replace(
        described_input,
        is_length=described_input.layout == "N" and is_integer and TIME in main.axes,
        is_float_mask=_is_float_mask(described_input),
    )


def _is_float_mask(given: Input) -> bool:
    """Whether the input is named like a mask, has one float per step, and holds only mask values."""
    has_channels = any(size > 1 for size, letter in zip(given.shape, given.layout) if letter not in "NT")
    if given.is_whole or has_channels or "mask" not in (given.name or "").lower() or TIME not in given.axes:
        return False
    example = given.example
    return example is None or (not example.is_meta and _has_only_mask_values(example))


def _has_only_mask_values(example: torch.Tensor) -> bool:
    """Whether every element is 0, 1, or a large negative value that masks attention scores."""
    return bool(((example == 0) | (example == 1) | (example.double() <= -1e4)).all())


def _is_attention_mask(example: torch.Tensor | None) -> bool:
    """Whether the tensor is square and holds exactly two mask values, as an attention mask does."""
    if example is None or example.is_meta or example.dim() < 2 or example.shape[-1] != example.shape[-2]:
        return False
    return len(example.unique()) == 2 and _has_only_mask_values(example) and example.shape[-1] > 2


def _layout_from_signal(main: Input, given: _Given) -> str | None:
    """Infers the layout of a further input from the sizes that it shares with the signal."""
    shape = given.shape
    if len(shape) == len(main.shape) and all(shape[dim] == main.shape[dim] for dim in main.axis_dims):
        return main.layout
    letters = ["N" if dim == 0 and size == main.batch else "C" for dim, size in enumerate(shape)]
    for dim in main.axis_dims:
        same_size = [
            candidate for candidate, size in enumerate(shape) if size == main.shape[dim] and letters[candidate] == "C"
        ]
        if len(same_size) == 1:
            letters[same_size[0]] = main.layout[dim]
    is_plain = not (axis_letters := set(letters) & set(AXES)) and len(shape) <= (1 if given.example is None else 2)
    if is_plain or len(axis_letters) == len(main.axes):
        return "".join(letters)
    if len(shape) == len(main.shape) and ("T" not in axis_letters or letters.index("T") == main.layout.index("T")):
        return main.layout
    return "".join(letters) if "T" in axis_letters else _LAYOUT_BY_RANK.get(len(shape))


def _checked_layout(layout: str | None, shape: tuple[int, ...]) -> str:
    if layout is None:
        raise RfcliError(f"a shape of {len(shape)} dimensions needs a --layout")
    if unknown := sorted(set(layout) - {"N", "C", *AXES}):
        known = "N (batch), C (channel), T (time), F (frequency), D, H, W"
        raise RfcliError(f"--layout {layout}: {listing(unknown)} is none of {known}")
    if len(layout) != len(shape):
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {len(shape)} dimensions")
    if repeated := [letter for letter in ("N", *AXES) if layout.count(letter) > 1]:
        raise RfcliError(f"--layout {layout} has {repeated[0]} twice")
    return layout


def _usual_dtype(given: _Given) -> torch.dtype | None:
    if given.example is not None:
        return given.example.dtype
    by_name = (dtype for pattern, dtype in _DTYPE_BY_NAME.items() if re.fullmatch(pattern, given.name or ""))
    return next(by_name, None) if len(given.shape) <= 2 else None


def _dtype(name: str | None) -> torch.dtype | None:
    dtype = getattr(torch, name.lower().removeprefix("torch."), None) if name else None
    if name and not isinstance(dtype, torch.dtype):
        raise RfcliError(f"--dtype {name} is no PyTorch element type; try float32, int64 or bool")
    return dtype


def guessed_input(model: nn.Module, layout: str | None) -> tuple[Input, str] | None:
    """Guesses the input from the first layer, and returns it with that layer's name.

    Returns None if that layer does not show where time is, as with a Linear.
    """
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
