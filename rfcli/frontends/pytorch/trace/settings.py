"""How a model is traced, and what one trace of it hands on to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.branches.conditions import Answers
from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting
from rfcli.model.places import Site


@dataclass
class Lessons:
    updated_buffers: set[str] = field(default_factory=set)
    """They are variable, though nothing shows it before the model writes to them."""
    read_in_eval: set[str] = field(default_factory=set)
    """The buffers that eval mode reads."""
    plain_moments: set[str] = field(default_factory=set)
    """The means and variances over time that look like a norm's statistics in training, but are none."""
    strangers: set[torch.UntypedStorage] = field(default_factory=set)
    """Tensors that were read, but that neither the model held nor an operator made."""
    harmless: dict[bool, dict[Site, bool]] = field(default_factory=lambda: {False: {}, True: {}})
    """By whether the model trains: the truth values that decide nothing, each with the answer to go by."""
    ignores_counts: set[bool] = field(default_factory=set)
    """By whether the model trains: it does the same work however many rows an expert gets."""
    distrusted: set[Site] = field(default_factory=set)
    """Where a value that goes to Python has turned out to matter."""
    stopped: dict[Site, str] = field(default_factory=dict)
    """What the other branch of an `if` does that cannot be contained."""
    streams: dict[object, Any] = field(default_factory=dict)
    """Each step function that has been solved, by how it was called. That holds at any length."""


@dataclass(frozen=True)
class Settings:
    scale: float = 1
    """Of the input's noise."""
    time_dims: Mapping[str, int] = field(default_factory=dict)
    """By output, the dimension that grows with the input, where the steps do not lie along it."""
    answers: Answers = field(default_factory=dict)
    """To the branch conditions that only a padding mask or a random draw decides."""
    literal: bool = False
    """Every operator gives its true result: no answer is forced, and no routing is pretended."""
    fitting: Fitting = field(default_factory=Fitting)
    may_give_up: bool = True
    """A fitting that finds no pattern through whole blocks makes way for the next."""
    state_dims: Mapping[int, tuple[int, ...]] | None = None
    """For one call of a step function: by input that is a state, the dimensions along which its elements differ."""
    lessons: Lessons = field(default_factory=Lessons)
    """Shared by all the traces of one model."""
