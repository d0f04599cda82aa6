"""A freshly built model, with what its source (a file, torchvision, timm, transformers) knows about calling it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rfcli.errors import Place, RfcliError
from rfcli.model.file_kinds import FileKind, kind_of, require_loadable
from rfcli.model.inputs import Input
from rfcli.model.options import Examples
from rfcli.model.torchscript import torchscript_file


@dataclass(frozen=True)
class Built:
    model: nn.Module
    inputs: tuple[Input, ...] = ()
    """The default inputs of a stock model."""
    notes: tuple[str, ...] = ()
    examples: Examples | None = None
    call_args: Mapping[str, object] = field(default_factory=dict)
    layout_is_guessed: bool | None = None
    """Whether the input's layout is a guess; None unless the source has inferred the layout itself."""
    narrowed: Iterable[nn.Module] = ()
    """For a model without weights, copies with fewer channels. The first that runs is used for the untraced runs."""
    in_full: Callable[[], nn.Module] | None = None
    """Builds the model with real weights; None if it has them already, or is too large."""
    guessed_frame: int | None = None
    """For a step graph, the number of values per call that are assumed to be one frame, but may be samples."""
    left_out: tuple[str, ...] = ()
    """Phrases for the verdict that say what no check of this model will cover."""

    @classmethod
    def of(cls, value: Any) -> "Built":
        """Wraps a module, an exported program, or a tuple of either with its example inputs."""
        if isinstance(value, nn.Module):
            return cls(value)
        if isinstance(value, torch.export.ExportedProgram):
            return cls(torch.export.unflatten(value), examples=value.example_inputs)
        model, *examples = value
        only_kwargs = len(examples) == 1 and isinstance(examples[0], Mapping)
        parts: list[Any] = [(), *examples] if only_kwargs else [*examples, {}]
        args, kwargs = parts[:2]
        if not isinstance(kwargs, Mapping):
            problem = f"the third part is a {type(kwargs).__name__}"
            raise RfcliError(f"expected (model, args) or (model, args, kwargs) with a dict of kwargs, but {problem}")
        return cls(cls.of(model).model, examples=(args if isinstance(args, list | tuple) else (args,), kwargs))


def is_model(value: object) -> bool:
    """Whether `Built.of` accepts the value."""
    if isinstance(value, tuple) and len(value) in (2, 3) and not is_model(value[1]):
        value = value[0]
    return isinstance(value, nn.Module | torch.export.ExportedProgram)


def exported_file(file: str, args: Mapping[str, object]) -> Built:
    """Loads a file that `torch.export.save` or `torch.jit.save` wrote."""
    require_loadable(file)
    if args:
        raise RfcliError("an exported model is built already, so it takes no --arg", Place(file))
    kind = kind_of(file)
    if kind is FileKind.TORCHSCRIPT:
        return Built(torchscript_file(file))
    if kind is None:
        problem = "it is no archive that torch.export.save wrote" if Path(file).is_file() else "no such file"
        raise RfcliError(problem, Place(file))
    return Built.of(torch.export.load(file))
