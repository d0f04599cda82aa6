"""Runs models in double precision, so that a small fault stands out from rounding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from rfcli.model.isolation import tensors_of


@contextmanager
def in_double_precision(*models: nn.Module) -> Iterator[None]:
    """Temporarily casts the models' tensors to double. A fault deep in an untrained network may barely show."""
    tensors = {id(tensor): tensor for model in models for tensor in tensors_of(model)}
    before, default = [(tensor, tensor.data) for tensor in tensors.values()], torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        for tensor, data in before:
            tensor.data = widened(data)
        yield
    finally:
        torch.set_default_dtype(default)
        for tensor, data in before:
            tensor.data = data


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in double precision. Integers and booleans stay as they are."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor if is_integer else tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
