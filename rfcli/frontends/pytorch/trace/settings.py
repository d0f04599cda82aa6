"""How a model is traced, what one run teaches the next, and why a trace may have to start over."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.branches.conditions import Answers
from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting
from rfcli.model.inputs import Input
from rfcli.model.places import Site


class Reason(Enum):
    """Why a trace starts over."""

    WRONG_INPUTS = "an input has another type or role than it was given"
    COMPILED = "the model has imported the compiler during the run"
    BUFFER_UPDATED = "a buffer that was taken as constant is written to"
    UNSEEN_TENSOR = "a tensor was read that no operator made; a second run shows whether it is a constant"
    NO_NORM = "a mean or a variance that was taken for a norm's reaches no buffer"
    BRANCH_MATTERS = "a branch or a routing that was forced changes the result"
    CANNOT_FORCE = "the model does not run, or gives no one result, with forced branches"


class Retrace(BaseException):
    """Ends an attempt at a trace. Not an `Exception`, so that the model does not catch it."""

    def __init__(self, reason: Reason, inputs: tuple[Input, ...] | None = None) -> None:
        """`inputs` are those to use from now on."""
        super().__init__(reason.value)
        self.reason, self.inputs = reason, inputs


@dataclass
class Lessons:
    """What earlier runs have shown about a model."""

    updated_buffers: set[str] = field(default_factory=set)
    """Buffers that the model writes to. They are variable, though nothing shows it before the write."""
    read_in_eval: set[str] = field(default_factory=set)
    """The buffers that eval mode reads."""
    plain_moments: set[str] = field(default_factory=set)
    """The means and variances over time that look like a norm's statistics in training, but are none."""
    unseen_storages: set[torch.UntypedStorage] = field(default_factory=set)
    """Tensors that were read, but that neither the model held nor an operator made."""
    harmless: dict[bool, dict[Site, bool]] = field(default_factory=lambda: {False: {}, True: {}})
    """For eval and training mode: the branch conditions that do not change the result, with the branch to take."""
    ignores_counts: set[bool] = field(default_factory=set)
    """The modes (True is training) in which it has been checked whether the number of an expert's rows matters."""
    distrusted: set[Site] = field(default_factory=set)
    """The places where a value goes to Python and changes the result. Each is a graph break."""
    stopped: dict[Site, str] = field(default_factory=dict)
    """For each `if` whose other branch the sandbox had to stop, what that branch tried to do."""
    streams: dict[object, Any] = field(default_factory=dict)
    """Each step function that has been solved, by how it was called. That holds at any length."""


@dataclass(frozen=True)
class Settings:
    scale: float = 1
    """The scale of the noise that the model gets as input."""
    time_dims: Mapping[str, int] = field(default_factory=dict)
    """By output, the dimension that grows with the input, where the steps do not lie along it."""
    answers: Answers = field(default_factory=dict)
    """The forced answers to the branch conditions that only a padding mask or a random draw decides."""
    literal: bool = False
    """Every operator gives its true result: no answer is forced, and no routing is pretended."""
    fitting: Fitting = field(default_factory=Fitting)
    may_give_up: bool = True
    """Whether to end a run early once whole blocks show no pattern, so that another fitting can be tried."""
    state_dims: Mapping[int, tuple[int, ...]] | None = None
    """For one call of a step function: by input that is a state, the dimensions along which its elements differ."""
    lessons: Lessons = field(default_factory=Lessons)
    """Shared by all the traces of one model."""
