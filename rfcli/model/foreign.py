"""A model that another runtime runs, with a PyTorch lowered model for the tracer to follow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from rfcli.errors import Place

_AS_LOWERED = ContextVar("as_twin", default=False)


@dataclass(frozen=True)
class Label:
    """What a file calls a node."""

    name: str
    groups: tuple[str, ...]
    place: Place | None


class Labelled(nn.Module):
    """A module whose layers take their name from a file, and not from its path."""

    label: Label


class Foreign(nn.Module):
    """It runs in its own runtime, except inside `as_lowered`."""

    def tapped(self, tensors: list[torch.Tensor], paths: list[str]) -> list[torch.Tensor]:
        """Runs natively, and gives what the lowered model's modules with these paths first return."""
        raise NotImplementedError

    def named_weights(self) -> Mapping[str, torch.Tensor]:
        raise NotImplementedError


@contextmanager
def as_lowered() -> Iterator[None]:
    token = _AS_LOWERED.set(True)
    try:
        yield
    finally:
        _AS_LOWERED.reset(token)


def runs_lowered() -> bool:
    return _AS_LOWERED.get()
