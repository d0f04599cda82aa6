"""Pairs the states that a step graph takes with those that it returns."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from rfcli.errors import RfcliError, listing, suggest
from rfcli.frontends.onnx.interface import Port
from rfcli.frontends.onnx.model import State

_NAMED_AS_A_STATE = re.compile(
    r"state|cache|past|hidden|mem|buf|context|history|carry|(^|[\W_])[hc]\d*($|[\W_])", re.IGNORECASE
)
_SHORTEST_SIGNAL = 16


def paired(
    ports: Sequence[Port], tensors: Sequence[Tensor], results: Mapping[str, object], asked: Sequence[str], signal: int
) -> list[State]:
    """Pairs by shape and order, from the end. `asked` corrects that, with INPUT=OUTPUT or INPUT=none."""
    names, chosen = [port.name for port in ports], dict(text.rpartition("=")[::2] for text in asked)
    for name, output in chosen.items():
        for own, known, what in ((name, names, "input"), (output, [*results, "none"], "output")):
            if own not in known:
                hint = suggest(own, known, 1) or f" It has {listing(known)}."
                raise RfcliError(f"--state {name}={output}: the graph has no {what} {own!r}.{hint}")
    free, states = [name for name in results if name not in chosen.values()], []
    for index in reversed(range(len(ports))):
        port, tensor = ports[index], tensors[index]
        if port.name not in chosen and index != signal and not _is_a_second_signal(port, tensor, tensors[signal]):
            fitting = [name for name in free if _continues(port, tensor, results[name])]
            exact = [name for name in fitting if getattr(results[name], "shape", None) == tensor.shape]
            if fitting and len(free) > 1:
                free.remove(chosen.setdefault(port.name, (exact or fitting)[-1]))
        if (output := chosen.get(port.name, "none")) != "none":
            result = results[output]
            if not isinstance(result, Tensor) or not _continues(port, tensor, result):
                raise RfcliError(f"--state {port.name}={output}: that output does not fit the input {port}")
            states.append(_state(index, port, tensor, output, result))
    if not free:
        raise RfcliError("--state leaves no output that is not a state")
    return states[::-1]


def first_signal(ports: Sequence[Port], asked: Sequence[str]) -> int:
    """Picks the first input that is not evidently a state."""
    states = {text.rpartition("=")[0] for text in asked if not text.endswith("=none")}
    plain = [index for index, port in enumerate(ports) if port.name not in states]
    if not plain:
        raise RfcliError("--state leaves no input for the signal")
    unnamed = (
        index
        for index in plain
        if not _NAMED_AS_A_STATE.search(ports[index].name) and len(ports[index].dims or "??") > 1
    )
    return next(unnamed, plain[0]) if not ports[plain[0]].name.startswith("hidden_states") else plain[0]


def _is_a_second_signal(port: Port, tensor: Tensor, signal: Tensor) -> bool:
    is_long = max(tensor.shape, default=0) >= _SHORTEST_SIGNAL
    is_alike = (tensor.shape == signal.shape and is_long) or not tensor.is_floating_point()
    return is_alike and not _NAMED_AS_A_STATE.search(port.name) and not re.search("offset|pos$|step", port.name)


def _continues(port: Port, tensor: Tensor, result: object) -> bool:
    if not isinstance(result, Tensor) or result.dtype != tensor.dtype or not port.takes(result.shape):
        return False
    return result.dim() == tensor.dim() and sum(a != b for a, b in zip(result.shape, tensor.shape)) <= 1


def _state(index: int, port: Port, tensor: Tensor, output: str, result: Tensor) -> State:
    """An open dimension that has grown holds the past, and starts empty. Any other is the batch."""
    grown = [dim for dim in port.open_dims if result.shape[dim] != tensor.shape[dim]]
    shape = tuple(0 if dim in grown else size for dim, size in enumerate(tensor.shape))
    return State(
        index, output, shape, tuple(dim for dim in port.open_dims if dim not in grown and shape[dim] == 1), port.dtype
    )
