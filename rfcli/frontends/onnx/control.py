"""The control-flow operators. Each is a module that takes the values of the enclosing scope, then its own inputs."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from rfcli.frontends.onnx.converters.table import require
from rfcli.frontends.onnx.lowered_model import Graph, Values

_MOST_ITERATIONS = 1 << 20


class If(nn.Module):
    def __init__(self, then_branch: Graph, else_branch: Graph) -> None:
        super().__init__()
        self.then_branch, self.else_branch = then_branch, else_branch

    def forward(self, around: Values, condition: Tensor) -> list[Any]:
        return (self.then_branch if condition else self.else_branch).run([], around)


class Loop(nn.Module):
    def __init__(self, body: Graph) -> None:
        super().__init__()
        self.body = body

    def forward(
        self, around: Values, most: Tensor | None = None, goes_on: Tensor | None = None, *carried: Any
    ) -> list[Any]:
        is_counted, collected = goes_on is None, []
        goes_on = torch.tensor(True) if goes_on is None else goes_on
        for iteration in count():
            if (most is not None and iteration >= int(most)) or not (is_counted or goes_on):
                break
            require(iteration < _MOST_ITERATIONS, "a loop without an end")
            goes_on, *results = self.body.run([torch.tensor(iteration), goes_on, *carried], around)
            carried = tuple(results[: len(carried)])
            collected.append(results[len(carried) :])
        require(collected or len(self.body.outputs) == 1 + len(carried), "a loop without a turn")
        return [*carried, *map(torch.stack, zip(*collected))]


class ScanOperator(nn.Module):
    def __init__(
        self,
        body: Graph,
        num_scan_inputs: int,
        scan_input_axes: Sequence[int] = (),
        scan_input_directions: Sequence[int] = (),
        scan_output_axes: Sequence[int] = (),
        scan_output_directions: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.body, self.states = body, len(body.inputs) - num_scan_inputs
        self.into = _axes_and_directions(scan_input_axes, scan_input_directions, num_scan_inputs)
        self.out = _axes_and_directions(scan_output_axes, scan_output_directions, len(body.outputs) - self.states)

    def forward(self, around: Values, *inputs: Tensor) -> list[Any]:
        carried, collected = list(inputs[: self.states]), []
        for steps in zip(
            *(given.unbind(axis)[::direction] for given, (axis, direction) in zip(inputs[self.states :], self.into))
        ):
            results = self.body.run([*carried, *steps], around)
            carried = results[: self.states]
            collected.append(results[self.states :])
        return [
            *carried,
            *(torch.stack(steps[::direction], axis) for steps, (axis, direction) in zip(zip(*collected), self.out)),
        ]


def _axes_and_directions(axes: Sequence[int], directions: Sequence[int], count: int) -> list[tuple[int, int]]:
    """Returns the axis of each scanned tensor, with its direction: 1 for forwards and -1 for backwards."""
    return [(axis, -1 if backwards else 1) for axis, backwards in zip(axes or [0] * count, directions or [0] * count)]


CONTROLS: dict[str, type[nn.Module]] = {"If": If, "Loop": Loop, "Scan": ScanOperator}
