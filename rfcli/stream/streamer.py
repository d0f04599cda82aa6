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
from rfcli.model.file_kinds import kind_of
from rfcli.model.imports import imported, made_by
from rfcli.model.isolation import protect_arguments
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.loader import building, built_from_code
from rfcli.model.methods import method_of
from rfcli.model.options import Against, TraceOptions, Zeros, is_onnx
from rfcli.model.places import on_each_new_module
from rfcli.model.torchscript import require_followable
from rfcli.network import TIME

_OTHER_SEED = 1


@dataclass(frozen=True)
class Streamer:
    """A streaming model, with its initial state and how to call it."""

    name: str
    model: nn.Module
    states: tuple[tuple[Any, ...], ...]
    """Candidates for the initial state, the likeliest first. What a factory returns can be read in several ways."""
    call_args: Mapping[str, Any]
    chunk: int | None = None
    """The chunk size, if the model accepts only one."""
    overlap: int = 0
    """The number of samples at the end of a chunk that are repeated at the start of the next."""
    method: str | None = None
    """The offline model's --method, if the streaming one has it too."""


@contextmanager
def streamer(against: Against, offline: LoadedModel, options: TraceOptions) -> Iterator[Streamer]:
    """Builds the streaming model, and passes it those of the offline model's arguments that its signature names."""
    target = against.model
    if not isinstance(target, str):
        if not _has_module(target):
            raise RfcliError(f"expected a torch.nn.Module or a target's name as the streaming model, got {target!r}")
        yield _streamer_of(target, None, against, offline, options.state)
    elif kind_of(target) or target.endswith(".pt2"):
        with building(target):
            saved = exported_file(target, against.arg).model
        require_followable(saved, target)
        yield _streamer_of(saved, target, against, offline, options.state)
    elif is_onnx(target):
        yield _step_graph(target, against, offline, options)
    else:
        source, _, name = target.rpartition(":")
        if source in ("", "hf", "timm"):
            raise RfcliError(f"--against {target}: name the streaming model as in file.py:NAME")

        def build() -> Any:
            maker = imported(source, name)
            shared = {} if _has_module(maker) or not callable(maker) else _accepted_arguments(maker, options.arg)
            with _seeded_like(offline.model, maker):
                return made_by(maker, target, {**shared, **against.arg}, _has_module)

        with built_from_code(target, options, offline.gpu, build) as made:
            yield _streamer_of(made, target, against, offline, options.state)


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


def _accepted_arguments(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A traced TorchScript module has no signature.
        return {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in values.items() if takes_any or key in parameters}


@contextmanager
def _seeded_like(offline: nn.Module, maker: object) -> Iterator[None]:
    """Seeds the build, so that an offline model that `maker` builds has the target's weights to load from.

    A class gets a different seed. Otherwise it could get the same weights by chance, and hide that their names differ.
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


def _streamer_of(
    made: Any, name: str | None, against: Against, offline: LoadedModel, state: tuple[Any, ...]
) -> Streamer:
    model, *given = made if isinstance(made, tuple) else [made]
    by_name = {key: value for key, value in offline.arguments.kwargs.items() if not isinstance(value, Slot)}
    method = offline.method if hasattr(model, (offline.method or "").partition(".")[0]) else None
    called = method_of(model, method)
    call_args = _accepted_arguments(getattr(called, "forward", called), by_name) | dict(against.call_arg)
    offline.gpu.serve(model)
    states: list[tuple[Any, ...]] = [tuple(given)]
    if state:
        states = [tuple(torch.zeros(given.shape) if isinstance(given, Zeros) else given for given in state)]
    elif len(given) == 1 and isinstance(given[0], list | tuple):
        # Several states; the example arguments of a call, which start with the chunk; or one nested state.
        states = [tuple(given[0]), tuple(given[0][len(offline.arguments.args) or 1 :]), tuple(given)]
    protect_arguments(*states, call_args)
    return Streamer(name or type(model).__name__, model, tuple(states), call_args, method=method)
