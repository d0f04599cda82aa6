"""Holds the cache of a convolution that gets one step in each hop as a matrix, with a row for each step.

Such a cache is joined and cut in one block of memory, and the kernel's taps are whole rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.stream.live.program import Instruction, Program, Register, run_as_it_is
from rfcli.stream.live.record import instances


class _Rows(NamedTuple):
    """Stands for a tensor [1, channels, steps]."""

    matrix: Tensor


def to_rows(cache: Tensor) -> Tensor:
    return cache[0].t().contiguous()


def from_rows(matrix: Tensor) -> Tensor:
    return matrix.t()[None]


def time_major_caches(program: Program, examples: Sequence[Tensor], caches: Sequence[int]) -> list[int]:
    """Returns those of the inputs `caches` that only convolutions read, once they are joined with one new step."""
    values, readers = program.values(examples), defaultdict(list)
    for instruction in program.instructions:
        for register in instruction.reads:
            readers[register].append(instruction)

    def fits(cache: int) -> bool:
        joins, next_cache = readers[Register(cache)], program.outputs[cache - program.inputs]
        if len(joins) != 1 or joins[0].name != "cat" or joins[0].args["dim"] != 2:
            return False
        (window,), (rows, *_, steps) = joins[0].results, values[cache].shape
        if values[cache].dim() != 3 or (rows, steps + 1) != (1, values[window.number].shape[2]):
            return False
        cuts = [each for each in readers[window] if each.results[0] is next_cache and not readers[each.results[0]]]
        convolutions = [each for each in readers[window] if _makes_one_step(each, window, values)]
        return len(cuts) == 1 and len(readers[window]) == 1 + len(convolutions) and not program.returns(window)

    return list(filter(fits, caches))


def _makes_one_step(instruction: Instruction, window: Register, values: Sequence[Tensor]) -> bool:
    args = instruction.args
    if instruction.name != "convolution" or instruction.reads != [window] or args["transposed"] or any(args["padding"]):
        return False
    return values[instruction.results[0].number].shape[2] == 1 and values[window.number].is_floating_point()


def time_major(program: Program, examples: Sequence[Tensor], chosen: Sequence[int]) -> Program:
    """Returns the program with these inputs, and their next values, as matrices. `examples` have them so already."""

    def function(*tensors: Tensor) -> list[Tensor]:
        given = (_Rows(tensor) if number in chosen else tensor for number, tensor in enumerate(tensors))
        return [result.matrix if isinstance(result, _Rows) else result for result in program(*given, run=_run)]

    return Program.of(function, examples)


def _run(instruction: Instruction, args: dict[str, Any]) -> Any:
    if not (found := instances(args, _Rows)):
        return run_as_it_is(instruction, args)
    matrix = found[0].matrix
    if instruction.name == "cat":
        return _Rows(torch.cat([matrix, args["tensors"][1].reshape(1, -1)]))
    if instruction.name != "convolution":
        return _Rows(matrix.narrow(0, 1, len(matrix) - 1))
    weight, bias, groups = args["weight"], args["bias"], args["groups"]
    if weight.shape[2] < len(matrix):
        matrix = matrix.index_select(0, torch.arange(weight.shape[2], device=matrix.device) * args["dilation"][0])
    if groups == 1:
        return F.linear(matrix.reshape(1, -1), weight.transpose(1, 2).flatten(1), bias).reshape(1, -1, 1)
    if groups == len(weight) == matrix.shape[1]:
        sums = (matrix * weight[:, 0].t().contiguous()).sum(0)
        return (sums if bias is None else sums + bias).reshape(1, -1, 1)
    return torch.conv1d(from_rows(matrix), weight, bias, groups=groups)
