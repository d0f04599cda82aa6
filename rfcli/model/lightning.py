"""Takes a model's input from the `example_input_array` that a LightningModule keeps for its summary."""

from dataclasses import replace

import torch
from torch import nn

from rfcli.model.input_specs import guessed_input
from rfcli.model.isolation import running
from rfcli.model.operators import map_only, tensors_in
from rfcli.model.options import Examples, TraceOptions

_USUAL_PEAKS = (1e-6, 1e6)


def with_lightning_example(model: nn.Module, options: TraceOptions) -> TraceOptions:
    """Returns the options with the model's own example, if it has one that holds tensors."""
    args, kwargs = map_only(torch.Tensor, _initialised, _arguments(model))
    tensors = tensors_in([*args, *kwargs.values()])
    if not tensors:
        return options
    # An example has no layout, so the first layer tells it, as it does without one.
    guess = None if options.layout else guessed_input(model, None)
    has_its_rank = guess is not None and len(guess[0].shape) == tensors[0].dim()
    layout = ((None, guess[0].layout),) if guess and has_its_rank else options.layout
    return replace(options, examples=(args, kwargs), layout=layout)


def _arguments(model: nn.Module) -> Examples:
    """Reads one argument, a sequence of them, or a dict."""
    if "example_input_array" not in dir(model):
        return (), {}
    try:
        with running(model):
            example = model.example_input_array
    except Exception:  # A property may need a trainer or a device. The input is then guessed, and a note says so.
        return (), {}
    if isinstance(example, dict):
        return (), example
    return (example if isinstance(example, tuple | list) else (example,)), {}


def _initialised(example: torch.Tensor) -> torch.Tensor:
    """Returns zeros, for which rfcli draws noise, in place of memory that was never written, as by `torch.empty`."""
    if not example.is_floating_point() or example.is_meta or example.layout != torch.strided or not example.numel():
        return example
    peak = float(example.detach().abs().nan_to_num(torch.inf, torch.inf).max())
    is_a_mask = bool(((example == 0) | (example == -torch.inf)).all())
    return example if is_a_mask or _USUAL_PEAKS[0] < peak < _USUAL_PEAKS[1] else torch.zeros_like(example)
