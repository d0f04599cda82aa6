"""Builds a model without weights, and fills in the weights that would hide a branch from a measurement."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rfcli.model.memory import has_memory

_LARGEST_RESERVED = 1 << 28
"""A layer allocates its weight before that moves to the meta device. Beyond this many elements, that may fail."""


def randomise_zero_weights(model: nn.Module, *, biases: bool = True) -> None:
    """Fills each all-zero weight, such as the last norm of a residual branch, since zeros would hide that branch."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_bias = "bias" in name
        if parameter.is_floating_point() and has_memory(parameter) and (biases or not is_bias) and not parameter.any():
            random = torch.randn(parameter.shape, generator=generator) / 10
            parameter.data.copy_(torch.ones(()) if parameter.dim() <= 1 and not is_bias else random)


def randomise_uniform_weights(model: nn.Module) -> None:
    """Adds noise to each weight that has one value everywhere, since training would make its positions differ.

    A layer's bias per channel stays. It is the same at every position, and noise in it would drown a faint signal.
    """
    generator = torch.Generator().manual_seed(0)
    biases = {id(module.bias) for module in model.modules() if _has_a_bias_per_channel(module)}
    for parameter in model.parameters():
        has_values = parameter.is_floating_point() and has_memory(parameter) and parameter.numel() > 0
        if has_values and id(parameter) not in biases and parameter.min() == parameter.max():
            noise = torch.randn(parameter.shape, generator=generator) / 10
            parameter.data.add_(noise.to(parameter.device))


def _has_a_bias_per_channel(module: nn.Module) -> bool:
    bias = getattr(module, "bias", None)
    return hasattr(module, "weight") and isinstance(bias, torch.Tensor) and bias.squeeze().dim() <= 1


@contextmanager
def without_weights() -> Iterator[None]:
    """Builds parameters on the meta device, where they take no memory. Buffers stay real, since masks are read."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # A tied weight must stay the same object.
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    plain_empty: Any = torch.empty

    def empty(*args: Any, **kwargs: Any) -> Any:
        blank: torch.Tensor = plain_empty(*args, **kwargs | {"device": "meta"})
        return blank if blank.numel() > _LARGEST_RESERVED else plain_empty(*args, **kwargs)

    vars(torch)["empty"] = empty
    try:
        with register_module_parameter_registration_hook(to_meta):
            yield
    finally:
        vars(torch)["empty"] = plain_empty
