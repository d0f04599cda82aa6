"""Converters for LSTM, GRU and RNN. The usual variants are one PyTorch call, and the others a loop over time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter, ints, require

State = list[Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Sigmoid": torch.sigmoid, "Relu": torch.relu}
_DEFAULT_ACTIVATIONS = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"], "rnn": ["Tanh"]}
_PYTORCH_ORDER = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn": (0,)}
"""The indices of ONNX's gates, in the order in which PyTorch stores them."""


def recurrent(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Sequence[Tensor]:
    x, usual = x.transpose(0, 1) if layout else x, _DEFAULT_ACTIVATIONS[kind]
    names = list(activations or usual)[: len(usual)]
    require(peepholes is None and not input_forget, "peepholes or coupled gates")
    require(
        set(names) <= _ACTIVATIONS.keys() and list(activations or names)[-len(names) :] == names, "these activations"
    )
    blank = x.new_zeros(len(w), x.shape[1], r.shape[-1])
    state = [
        blank if start is None else start.transpose(0, 1) if layout else start
        for start in (h, c)[: 1 + (kind == "lstm")]
    ]
    weights = [w, r, *(w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b).chunk(2, 1)]
    if (names == usual or names == ["Relu"]) and (linear_before_reset or kind != "gru"):
        run = partial(_with_torch_operator, kind if kind != "rnn" else f"rnn_{names[0].lower()}")
    else:
        cell = partial(_cell, kind, [_ACTIVATIONS[name] for name in names], bool(linear_before_reset))
        run = partial(_step_by_step, cell)
    if set(ints(lengths)) <= {len(x)}:
        y, state = run(x, weights, state, direction)
    else:
        y, state = _row_by_row(run, ints(lengths), x, weights, state, direction)
    return [y.transpose(0, 1), *(last.transpose(0, 1) for last in state)] if layout else [y.transpose(1, 2), *state]


def _row_by_row(
    run: Callable[..., tuple[Tensor, State]],
    lengths: list[int],
    x: Tensor,
    weights: list[Tensor],
    state: State,
    direction: str,
) -> tuple[Tensor, State]:
    """Runs each row up to its own length. Its later outputs are zeros."""
    require(min(lengths) > 0, "an empty sequence")
    outputs, lasts = [], []
    for row, length in enumerate(lengths):
        y, last = run(x[:length, row : row + 1], weights, [part[:, row : row + 1] for part in state], direction)
        outputs.append(torch.cat([y, y.new_zeros(len(x) - length, *y.shape[1:])]))
        lasts.append(last)
    return torch.cat(outputs, 1), [torch.cat(parts, 1) for parts in zip(*lasts)]


def _with_torch_operator(
    name: str, x: Tensor, weights: list[Tensor], state: State, direction: str
) -> tuple[Tensor, State]:
    """Runs PyTorch's own operator. Returns the output as (time, batch, direction, hidden), and the last state."""
    order = _PYTORCH_ORDER[name.partition("_")[0]]
    weights = [torch.cat([weight.chunk(len(order), 1)[gate] for gate in order], 1) for weight in weights]
    if direction == "reverse":  # PyTorch runs in reverse only as half of a bidirectional layer.
        weights, state = ([torch.cat([tensor, tensor]) for tensor in tensors] for tensors in (weights, state))
    flat, is_bidirectional = (
        [weight[index] for index in range(len(weights[0])) for weight in weights],
        direction != "forward",
    )
    y, *last = getattr(torch, name)(
        x, state if name == "lstm" else state[0], flat, True, 1, 0.0, False, is_bidirectional, False
    )
    y = y.unflatten(2, (len(weights[0]), -1))
    return (y[:, :, 1:], [tensor[1:] for tensor in last]) if direction == "reverse" else (y, last)


def _step_by_step(
    cell: Callable[..., State], x: Tensor, weights: list[Tensor], state: State, direction: str
) -> tuple[Tensor, State]:
    outputs, lasts = [], []
    for index, (w, r, w_bias, r_bias) in enumerate(zip(*weights)):
        state_now, steps, stride = [part[index] for part in state], [], -1 if index or direction == "reverse" else 1
        for step in F.linear(x, w, w_bias).unbind()[::stride]:
            state_now = cell(step, r, r_bias, *state_now)
            steps.append(state_now[0])
        outputs.append(torch.stack(steps[::stride]))
        lasts.append(state_now)
    return torch.stack(outputs, 2), [torch.stack(parts) for parts in zip(*lasts)]


def _cell(
    kind: str,
    activations: Sequence[Callable[[Tensor], Tensor]],
    linear_first: bool,
    given: Tensor,
    r: Tensor,
    bias: Tensor,
    h: Tensor,
    c: Tensor | None = None,
) -> State:
    """Computes one time step. `given` is the input after its linear projection."""
    carried, activation = F.linear(h, r, bias), activations[0]
    if kind == "rnn":
        return [activation(given + carried)]
    if c is not None:
        input_gate, output_gate, forget_gate, candidate = (given + carried).chunk(4, -1)
        c = activation(forget_gate) * c + activation(input_gate) * activations[1](candidate)
        return [activation(output_gate) * activations[2](c), c]
    gates = slice(2 * h.shape[-1])
    keep, reset = activation(given[:, gates] + carried[:, gates]).chunk(2, -1)
    rest = (
        reset * carried[:, gates.stop :] if linear_first else F.linear(reset * h, r[gates.stop :], bias[gates.stop :])
    )
    return [(1 - keep) * activations[1](given[:, gates.stop :] + rest) + keep * h]


for name in _DEFAULT_ACTIVATIONS:
    converter(name.upper(), 1, 2, 3)(partial(recurrent, name))
