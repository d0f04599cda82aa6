"""Builds a streaming model, and finds the state that it starts from."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.frontends.models import require_onnx
from rfcli.model.built import exported_file
from rfcli.model.imports import importable, imported, made_by
from rfcli.model.isolation import protect_arguments
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.loader import building
from rfcli.model.options import Against, TraceOptions, Zeros, is_onnx
from rfcli.model.places import on_each_new_module
from rfcli.network import TIME

_OTHER_SEED = 1


@dataclass(frozen=True)
class Streamer:
    name: str
    model: nn.Module
    states: tuple[tuple[Any, ...], ...]
    """What it starts from. A factory's tensors can be read in two ways, and the likelier comes first."""
    call_args: Mapping[str, Any]
    chunk: int | None = None
    """The only size of chunk that it takes."""
    overlap: int = 0
    """So many samples at the end of a chunk come again at the start of the next."""


@contextmanager
def streamer(against: Against, offline: LoadedModel, options: TraceOptions) -> Iterator[Streamer]:
    """Builds the streaming model. It also gets those of the offline one's arguments that it names."""
    target = against.model
    if not isinstance(target, str):
        if not _has_module(target):
            raise RfcliError(f"expected a torch.nn.Module or a target's name as the streaming model, got {target!r}")
        yield _opened(target, None, against, offline, options.state)
    elif is_onnx(target):
        yield _step_graph(target, against, offline, options)
    elif target.endswith(".pt2"):
        yield _opened(exported_file(target, against.arg).model, target, against, offline, options.state)
    else:
        source, _, name = target.rpartition(":")
        if source in ("", "hf", "timm"):
            raise RfcliError(f"--against {target}: name the streaming model as in file.py:NAME")
        with importable(source, options.project):
            with building(target):
                found = imported(source, name)
                shared = {} if _has_module(found) or not callable(found) else _named_by(found, options.arg)
                with _seeded_like(offline.model, found):
                    made = made_by(found, target, {**shared, **against.arg}, _has_module)
            yield _opened(made, target, against, offline, options.state)


def _step_graph(file: str, against: Against, offline: LoadedModel, options: TraceOptions) -> Streamer:
    require_onnx(file)
    from rfcli.frontends.onnx.loader import onnx_step

    step = onnx_step(file, TraceOptions(arg=against.arg, call_arg=against.call_arg, pairs=options.pairs))
    dims, time = step.call.ports[step.order[0]].dims or (), offline.inputs[0].dim_of(TIME) or 0
    size = dims[time] if time < len(dims) else None
    states = tuple(state.zeros(offline.rows or 1) for state in step.states)
    return Streamer(file, step, (states,), {}, size if isinstance(size, int) else None)


def _has_module(value: object) -> bool:
    return isinstance(value[0] if isinstance(value, tuple) and value else value, nn.Module)


def _named_by(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A traced TorchScript module has no signature.
        return {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in values.items() if takes_any or key in parameters}


@contextmanager
def _seeded_like(offline: nn.Module, maker: object) -> Iterator[None]:
    """Gives an offline model that is built on the way the weights that the target has, so that they can be loaded.

    A class gets another seed. Else it could come by the same weights under other names, and hide that these differ.
    """
    seed, is_first = _OTHER_SEED if inspect.isclass(maker) else 0, True

    def reseed(module: nn.Module) -> None:
        nonlocal is_first
        if is_first and type(module).__qualname__ == type(offline).__qualname__ and torch.initial_seed() == seed:
            is_first = False
            torch.manual_seed(0)

    torch.manual_seed(seed)
    with on_each_new_module(reseed if not type(offline).__module__.startswith("torch.") else lambda module: None):
        yield


def _opened(made: Any, name: str | None, against: Against, offline: LoadedModel, state: tuple[Any, ...]) -> Streamer:
    model, *given = made if isinstance(made, tuple) else [made]
    by_name = {key: value for key, value in offline.arguments.kwargs.items() if not isinstance(value, Slot)}
    call_args = _named_by(model.forward, by_name) | dict(against.call_arg)
    states: list[tuple[Any, ...]] = [tuple(given)]
    if state:
        states = [tuple(torch.zeros(given.shape) if isinstance(given, Zeros) else given for given in state)]
    elif len(given) == 1 and isinstance(given[0], list | tuple):
        # Several states; the example arguments of a call, which start with the chunk; or one nested state.
        states = [tuple(given[0]), tuple(given[0][len(offline.arguments.args) or 1 :]), tuple(given)]
    protect_arguments(*states, call_args)
    return Streamer(name or type(model).__name__, model, tuple(states), call_args)
