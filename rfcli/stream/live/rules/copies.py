"""Proves that a few steps are copies of another tensor's, as in `cat([x[..., :1], x])`. Equal values would not."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rfcli.stream.live.nodes import Node
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.program import Program
from rfcli.stream.live.record import Value, instances

_MOVES = ("slice", "select", "unsqueeze", "squeeze", "reshape", "expand", "repeat", "flip", "cat", "stack")


def copies_in(
    operation: Operation, values: Sequence[Value], like: Node, *, from_the_end: bool
) -> tuple[Node | None, tuple[int, ...]]:
    """Finds the node of which a part holds whole steps, and their positions; None if it is anything else."""
    chains = [_moves_to(value) for value in values]
    depth = next((n for n, value in enumerate(chains[0]) if _is_timed(operation.nodes.get(value))), None)
    if depth is None or any(len(chain) <= depth for chain in chains):
        return None, ()
    other, dim = operation.nodes[chains[0][depth]], like.type.time.dim
    if (other.type.sized(1), other.type.dtype) != (like.type.sized(1), like.type.dtype):
        return None, ()
    if replace(other.type.time, offset=0) != replace(like.type.time, offset=0):
        return None, ()
    found = {_positions(chain[depth], chain[0], dim, from_the_end) for chain in chains}
    positions = found.pop()
    return (other, positions) if positions and not found else (None, ())


def _is_timed(node: Node | None) -> bool:
    return node is not None and len(node.type.times) == 1


def _moves_to(value: Value) -> list[Value]:
    """Returns a tensor, and those that it was made from by operators that only move elements."""
    chain = [value]
    while (call := chain[-1].call) and call.name in _MOVES and len(set(operands := instances(call.args, Value))) == 1:
        chain.append(operands[0])
    return chain


def _positions(source: Value, part: Value, dim: int, from_the_end: bool) -> tuple[int, ...]:
    """Makes the part again from numbered elements, and returns which steps it has. Empty unless those are whole."""
    numbered = torch.arange(source.tensor.numel()).reshape(source.shape)
    (moved,) = Program.between([source], [part])(numbered)
    steps = (moved if moved.dim() == numbered.dim() else moved.unsqueeze(dim)).movedim(dim, 0)
    positions = steps.reshape(len(steps), -1)[:, 0] // numbered.stride(dim) % source.shape[dim]
    if not numbered.movedim(dim, 0)[positions].equal(steps):
        return ()
    return tuple((positions - source.shape[dim] * from_the_end).tolist())
