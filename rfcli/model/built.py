"""A model as its source hands it over, with what that source knows about calling it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import nn

from rfcli.errors import Place, RfcliError
from rfcli.model.inputs import Input
from rfcli.model.options import Examples


@dataclass(frozen=True)
class Built:
    model: nn.Module
    inputs: tuple[Input, ...] = ()
    """A stock model's own."""
    notes: tuple[str, ...] = ()
    examples: Examples | None = None
    call_args: Mapping[str, object] = field(default_factory=dict)
    layout_is_guessed: bool | None = None
    """Set by a source that has worked the layout out itself."""
    narrowed: Iterable[nn.Module] = ()
    """For a model without weights, copies with fewer channels. The first that runs does so in its place."""
    in_full: Callable[[], nn.Module] | None = None
    """Builds it with weights, if it is small enough for that."""
    guessed_frame: int | None = None
    """For a step graph, so many values of each call are taken for one step, though they may be samples."""
    left_out: tuple[str, ...] = ()
    """Words for what no check of it will cover."""

    @classmethod
    def of(cls, value: Any) -> "Built":
        """Opens a module, an exported program, or either with its example inputs."""
        if isinstance(value, nn.Module):
            return cls(value)
        if isinstance(value, torch.export.ExportedProgram):
            return cls(torch.export.unflatten(value), examples=value.example_inputs)
        model, *given = value
        by_name_alone = len(given) == 1 and isinstance(given[0], Mapping)
        parts: list[Any] = [(), *given] if by_name_alone else [*given, {}]
        args, kwargs = parts[:2]
        if not isinstance(kwargs, Mapping):
            problem = f"the third part is a {type(kwargs).__name__}"
            raise RfcliError(f"expected (model, args) or (model, args, kwargs) with a dict of kwargs, but {problem}")
        return cls(cls.of(model).model, examples=(args if isinstance(args, list | tuple) else (args,), kwargs))


def is_model(value: object) -> bool:
    if isinstance(value, tuple) and len(value) in (2, 3) and not is_model(value[1]):
        value = value[0]
    return isinstance(value, nn.Module | torch.export.ExportedProgram)


def exported_file(file: str, args: Mapping[str, object]) -> Built:
    if args:
        raise RfcliError("an exported model is built already, so it takes no --arg", Place(file))
    if not is_zipfile(file):
        problem = "it is no archive that torch.export.save wrote" if Path(file).is_file() else "no such file"
        raise RfcliError(problem, Place(file))
    return Built.of(torch.export.load(file))
