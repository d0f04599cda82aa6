"""Base classes for a model that another runtime runs. The tracer follows its lowered model: a PyTorch equivalent."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from rfcli.errors import Place

_AS_LOWERED = ContextVar("as_lowered", default=False)


@dataclass(frozen=True)
class Label:
    """The name, the enclosing modules and the source line that a model file records for a node."""

    name: str
    groups: tuple[str, ...]
    place: Place | None


class Labelled(nn.Module):
    """A module whose layers are named by its `label`, and not by its path in the module tree."""

    label: Label


class Foreign(nn.Module):
    """A model that runs in its own runtime, such as onnxruntime. Inside `as_lowered`, it runs as PyTorch operations."""

    def tapped(self, tensors: list[torch.Tensor], paths: list[str]) -> list[torch.Tensor]:
        """Runs in the model's own runtime, and returns the first output of each lowered module in `paths`."""
        raise NotImplementedError

    def overriding(self, path: str, tensor: torch.Tensor) -> AbstractContextManager[None]:
        """Makes the model's own runtime take this tensor for the first output of the lowered module at `path`."""
        raise NotImplementedError

    def named_weights(self) -> Mapping[str, torch.Tensor]:
        raise NotImplementedError


@contextmanager
def as_lowered() -> Iterator[None]:
    """Makes each `Foreign` model run as PyTorch operations, so that it can be traced or differentiated."""
    token = _AS_LOWERED.set(True)
    try:
        yield
    finally:
        _AS_LOWERED.reset(token)


def runs_lowered() -> bool:
    return _AS_LOWERED.get()
