"""A model that another runtime runs, with a PyTorch twin for the tracer to follow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from rfcli.errors import Place

_AS_TWIN = ContextVar("as_twin", default=False)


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
    """It runs in its own runtime, except inside `as_twin`."""

    def tapped(self, tensors: list[torch.Tensor], paths: list[str]) -> list[torch.Tensor]:
        """Runs natively, and gives what the twin's modules with these paths first return."""
        raise NotImplementedError

    def named_weights(self) -> Mapping[str, torch.Tensor]:
        raise NotImplementedError


@contextmanager
def as_twin() -> Iterator[None]:
    token = _AS_TWIN.set(True)
    try:
        yield
    finally:
        _AS_TWIN.reset(token)


def runs_as_twin() -> bool:
    return _AS_TWIN.get()
