"""A model that is ready to run, whatever kind of target named it."""

from dataclasses import dataclass

from torch import nn

from rfcli.harness.inputs import Input


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    inputs: tuple[Input, ...]
    notes: tuple[str, ...] = ()
    guessed_from: str | None = None
    """The layer from which the input's shape was guessed."""
