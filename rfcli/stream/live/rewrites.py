"""Replaces operators with others that are faster on the few steps of one hop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.model.operators import tags_of
from rfcli.stream.live.program import Instruction, Program, Register, run_as_it_is
from rfcli.stream.live.record import instances, replaced

Rewrite = Callable[..., Any]
"""Takes an operator's arguments by name, and returns its result, or None to leave the operator as it is."""
_MOST_COLUMNS = 256
"""A convolution with up to this many outputs in each channel is faster as a matrix product."""
_MOST_TAKEN = 1024
"""Up to this many elements are picked faster one by one than through views."""
_MOST_CELLS = 4
"""An RNN on up to this many steps is faster cell by cell."""
_RESHAPES = {"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "narrow", "slice", "select"}
_REORDERINGS = {"transpose", "permute", "movedim", "t"}


def optimised(program: Program, examples: Sequence[Sequence[Tensor]], rewrites: dict[str, Rewrite]) -> Program:
    """Applies the rewrites, and joins reshapes. Where a cache grows, `examples` has the arguments of two hops."""

    def run(instruction: Instruction, args: dict[str, Any]) -> Any:
        result = rewrites[instruction.name](**args) if instruction.name in rewrites else None
        return run_as_it_is(instruction, args) if result is None else result

    return _with_fewer_reshapes(Program.of(lambda *tensors: program(*tensors, run=run), examples[0]), examples)


def _with_fewer_reshapes(program: Program, examples: Sequence[Sequence[Tensor]]) -> Program:
    """Replaces each chain of operators that only change the shape with one reshape, or with none."""
    in_two_hops = enumerate(zip(*map(program.values, examples))) if examples[1:] else ()
    growing = {Register(number) for number, (first, second) in in_two_hops if first.shape != second.shape}
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def reshaped(tensor: Tensor, shape: torch.Size) -> Tensor:
        _, original = originals.get(id(tensor), (tensor, tensor))
        if original.shape == shape:
            return original
        result = original.reshape(shape)
        originals[id(result)] = result, original
        return result

    def run(instruction: Instruction, args: dict[str, Any]) -> Any:
        result, source = run_as_it_is(instruction, args), next(iter(args.values()))
        if not growing.isdisjoint([*instruction.reads, *instruction.results]):
            return result
        operands = instances(args, Tensor)
        shapes = {originals[id(each)][1].shape for each in operands if id(each) in originals}
        is_pointwise = "pointwise" in tags_of(instruction.func) and isinstance(result, Tensor)
        if is_pointwise and len(shapes) == 1 and all(each.shape == result.shape for each in operands):
            # Ahead of the reshape, onnxruntime can fuse it with a product.
            original = run_as_it_is(instruction, replaced(args, Tensor, partial(reshaped, shape=shapes.pop())))
            return reshaped(original, result.shape)
        return reshaped(source, result.shape) if _keeps_order(instruction, source, result) else result

    return Program.of(lambda *tensors: program(*tensors, run=run), examples[0])


def _keeps_order(instruction: Instruction, source: Tensor, result: Tensor) -> bool:
    if instruction.name in _RESHAPES:
        return (source.numel(), source.dtype) == (result.numel(), result.dtype)
    if instruction.name not in _REORDERINGS:
        return False
    in_order = torch.empty(source.shape, device="meta")
    return bool(run_as_it_is(instruction, instruction.args | {"self": in_order}).is_contiguous())


def _is_plain(input: Tensor, weight: Tensor, groups: int) -> bool:
    return weight.dim() == input.dim() == 3 and groups == 1 and input.is_cpu


def _polyphase(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, convolve: Rewrite) -> Tensor:
    """Runs a transposed convolution, of which only whole blocks are kept, as a plain one with a filter per phase."""
    taps = -(-weight.shape[2] // stride)
    phases = F.pad(weight, (0, taps * stride - weight.shape[2])).unflatten(2, (taps, stride)).flip(2)
    filters = phases.permute(1, 3, 0, 2).flatten(0, 1).contiguous()
    blocks: Tensor = convolve(input, filters, None if bias is None else bias.repeat_interleave(stride), 1, 1)
    return blocks.reshape(len(input), -1, stride, blocks.shape[2]).transpose(2, 3).flatten(2)


def as_a_product(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int, most_taken: int = _MOST_TAKEN
) -> Tensor:
    """Runs a convolution along one axis, without padding, as one matrix product with all its windows."""
    span = (weight.shape[2] - 1) * dilation + 1
    rows, count = len(input), (input.shape[2] - span) // stride + 1
    if rows * count > _MOST_COLUMNS:
        return torch.conv1d(input, weight, bias, stride, 0, dilation)

    def windows(steps: Tensor) -> Tensor:
        if count == 1:
            return steps[..., :span:dilation].reshape(rows, -1)
        if weight.shape[2] == 1:
            return steps[..., ::stride].transpose(1, 2).reshape(rows * count, -1)
        return steps.unfold(2, span, stride)[..., ::dilation].transpose(1, 2).reshape(rows * count, -1)

    is_whole = count == 1 and input.shape[2] == weight.shape[2]
    if is_whole or rows * count * weight[0].numel() > most_taken:
        columns = windows(input)
    else:
        columns = input.take(windows(torch.arange(input.numel()).reshape(input.shape)))
    return F.linear(columns, weight.flatten(1), bias).reshape(rows, count, -1).transpose(1, 2)


def along_one_axis(convolve: Rewrite) -> Rewrite:
    """Returns the rewrite that runs a convolution along one axis, transposed or not, by `convolve`."""

    def rewrite(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool, **args: Any) -> Any:
        (stride, *_), (padding, *_), (dilation, *_) = args["stride"], args["padding"], args["dilation"]
        if not _is_plain(input, weight, groups):
            return None
        if not transposed:
            return None if padding else convolve(input, weight, bias, stride, dilation)
        blocks, rest = divmod(weight.shape[2] + args["output_padding"][0], stride)
        is_in_blocks = dilation == 1 and not rest and padding == (blocks - 1) * stride
        return _polyphase(input, weight, bias, stride, convolve) if is_in_blocks else None

    return rewrite


def _cell_by_cell(cell: Callable[..., Any]) -> Rewrite:
    def rewrite(input: Tensor, hx: Any, params: list[Tensor], num_layers: int, batch_first: bool, **args: Any) -> Any:
        dim, each, is_lstm = int(batch_first), len(params) // num_layers, isinstance(hx, list)
        if args["bidirectional"] or each != 2 + 2 * args["has_biases"] or input.shape[dim] > _MOST_CELLS:
            return None
        steps, last = [input.select(dim, n) for n in range(input.shape[dim])], []
        for layer in range(num_layers):
            state = [part[layer] for part in (hx if is_lstm else [hx])]
            for n, step in enumerate(steps):
                result = cell(step, state if is_lstm else state[0], *params[layer * each : (layer + 1) * each])
                state = list(result) if is_lstm else [result]
                steps[n] = state[0]
            last.append(state)
        return _stacked(steps, dim), *(_stacked(parts, 0) for parts in zip(*last))

    return rewrite


def _stacked(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.stack(list(tensors), dim) if tensors[1:] else tensors[0].unsqueeze(dim)


FOR_PYTORCH: dict[str, Rewrite] = {
    "convolution": along_one_axis(as_a_product),
    "gru": _cell_by_cell(torch.gru_cell),
    "lstm": _cell_by_cell(torch.lstm_cell),
}
