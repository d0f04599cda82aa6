"""How a model is traced, and what one trace of it hands on to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch


@dataclass
class Lessons:
    updated_buffers: set[str] = field(default_factory=set)
    """They are free, though nothing shows it before the model writes to them."""
    strangers: set[torch.UntypedStorage] = field(default_factory=set)
    """Tensors that were read, but that neither the model held nor an operator made."""


@dataclass(frozen=True)
class Settings:
    training: bool = False
    scale: float = 1
    """Of the input's noise."""
    seed: int = 0
    """Of the model's own random draws."""
    time_dims: Mapping[str, int] = field(default_factory=dict)
    """By output, the dimension that grows with the input, where the steps do not lie along it."""
    lessons: Lessons = field(default_factory=Lessons)
    """Shared by all the traces of one model."""
