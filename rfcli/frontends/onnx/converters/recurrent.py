"""Recurrent layers. The usual kinds are one call of PyTorch's, and the others a loop over the steps."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter, ints, require

State = list[Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Sigmoid": torch.sigmoid, "Relu": torch.relu}
_USUAL = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"], "rnn": ["Tanh"]}
_PYTORCH_ORDER = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn": (0,)}
"""Of the gates."""


def _recurrent(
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
    x, usual = x.transpose(0, 1) if layout else x, _USUAL[kind]
    names = list(activations or usual)[: len(usual)]
    require(peepholes is None and not input_forget, "peepholes or coupled gates")
    require(
        set(names) <= _ACTIVATIONS.keys() and list(activations or names)[-len(names) :] == names, "these activations"
    )
    require(set(ints(lengths)) <= {len(x)}, "sequences of different lengths")
    blank = x.new_zeros(len(w), x.shape[1], r.shape[-1])
    state = [
        blank if start is None else start.transpose(0, 1) if layout else start
        for start in (h, c)[: 1 + (kind == "lstm")]
    ]
    weights = [w, r, *(w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b).chunk(2, 1)]
    if (names == usual or names == ["Relu"]) and (linear_before_reset or kind != "gru"):
        y, state = _at_once(kind if kind != "rnn" else f"rnn_{names[0].lower()}", x, weights, state, direction)
    else:
        cell = partial(_cell, kind, [_ACTIVATIONS[name] for name in names], bool(linear_before_reset))
        y, state = _step_by_step(cell, x, weights, state, direction)
    return [y.transpose(0, 1), *(last.transpose(0, 1) for last in state)] if layout else [y.transpose(1, 2), *state]


def _at_once(name: str, x: Tensor, weights: list[Tensor], state: State, direction: str) -> tuple[Tensor, State]:
    """Gives the outputs by step, row and direction, and the last state."""
    order = _PYTORCH_ORDER[name.partition("_")[0]]
    weights = [torch.cat([weight.chunk(len(order), 1)[gate] for gate in order], 1) for weight in weights]
    if direction == "reverse":  # PyTorch runs backwards only beside a run forwards.
        weights, state = ([torch.cat([tensor, tensor]) for tensor in each] for each in (weights, state))
    flat, both_ways = [weight[way] for way in range(len(weights[0])) for weight in weights], direction != "forward"
    y, *last = getattr(torch, name)(
        x, state if name == "lstm" else state[0], flat, True, 1, 0.0, False, both_ways, False
    )
    y = y.unflatten(2, (len(weights[0]), -1))
    return (y[:, :, 1:], [tensor[1:] for tensor in last]) if direction == "reverse" else (y, last)


def _step_by_step(
    cell: Callable[..., State], x: Tensor, weights: list[Tensor], state: State, direction: str
) -> tuple[Tensor, State]:
    outputs, lasts = [], []
    for way, (w, r, w_bias, r_bias) in enumerate(zip(*weights)):
        state_now, steps, turn = [part[way] for part in state], [], -1 if way or direction == "reverse" else 1
        for step in F.linear(x, w, w_bias).unbind()[::turn]:
            state_now = cell(step, r, r_bias, *state_now)
            steps.append(state_now[0])
        outputs.append(torch.stack(steps[::turn]))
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
    carried, squash = F.linear(h, r, bias), activations[0]
    if kind == "rnn":
        return [squash(given + carried)]
    if c is not None:
        into, out, forget, new = (given + carried).chunk(4, -1)
        c = squash(forget) * c + squash(into) * activations[1](new)
        return [squash(out) * activations[2](c), c]
    gates = slice(2 * h.shape[-1])
    keep, reset = squash(given[:, gates] + carried[:, gates]).chunk(2, -1)
    rest = (
        reset * carried[:, gates.stop :] if linear_first else F.linear(reset * h, r[gates.stop :], bias[gates.stop :])
    )
    return [(1 - keep) * activations[1](given[:, gates.stop :] + rest) + keep * h]


for name in _USUAL:
    converter(name.upper(), 1, 2, 3)(partial(_recurrent, name))
