"""Measures real PyTorch operators by brute force. It shares no code with rfcli."""

import copy
import random
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from math import ceil

import numpy as np
import torch


def reads_by_nudging(function, shape, in_dim=-1, out_dim=-1):
    """reads[n, t]: whether output n changes when input t does. Large nudges get past max and ReLU."""
    generator = torch.Generator().manual_seed(0)
    reads = None
    with torch.no_grad():
        for size in (0.5, 300.0, -300.0):
            x = torch.randn(shape, generator=generator, dtype=torch.float64)
            base = function(x.clone())
            if reads is None:
                reads = np.zeros((base.shape[out_dim], shape[in_dim]), bool)
            for t in range(shape[in_dim]):
                nudged = x.clone()
                column = nudged.select(in_dim, t)
                column += size * (0.5 + torch.rand(column.shape, generator=generator, dtype=torch.float64))
                changed = function(nudged) != base
                reads[:, t] |= changed.movedim(out_dim, 0).reshape(len(reads), -1).any(1).numpy()
    return reads


def reads_of_linear(function, length):
    """The same for a linear network with positive weights on [batch, 1, length]: one impulse per batch row."""
    with torch.no_grad():
        return (function(torch.eye(length, dtype=torch.float64)[:, None]) != 0).any(1).T.numpy()


def length_function(function, shape, in_dim=-1, out_dim=-1):
    @cache
    def length(size):
        dims = list(shape)
        dims[in_dim] = size
        with torch.no_grad():
            return function(torch.zeros(dims, dtype=torch.float64)).shape[out_dim]

    return length


@dataclass
class Measured:
    rf: int | None
    holes: int | None
    jump: Fraction
    eaten: Fraction
    lookahead: int
    furthest: int
    """The most that any output, the borders included, reads past its due sample."""

    @property
    def leaks(self):
        return self.furthest > 0


def measure(reads, length, period, chunk=1):
    """The definitions in docs/concepts.md, taken literally. `period` is a multiple of every stride."""
    total = reads.shape[1]
    per_period = length(total + period) - length(total)
    jump = Fraction(period, per_period)
    # The shortest input for each count of outputs, measured over one period and continued from there.
    shortest = {}
    for size in range(total + 1, total + period + 1):
        for count in range(length(size - 1) + 1, length(size) + 1):
            shortest[count] = size
    eaten = max(0, min(size - count * jump for count, size in shortest.items()))

    def due(n):
        turns = (min(shortest) - (n + 1) + per_period - 1) // per_period
        exists = shortest[n + 1 + turns * per_period] - turns * period - 1
        return min(exists, ceil((n + 1) * jump + eaten) - 1) // chunk * chunk + chunk - 1

    taps = [np.flatnonzero(row) for row in reads]
    first = len(taps) // 2 - per_period // 2
    interior = [(n, taps[n]) for n in range(first, first + per_period) if taps[n].size]
    return Measured(
        rf=max((int(own[-1] - own[0] + 1) for _, own in interior), default=None),
        holes=max((int(own[-1] - own[0] + 1 - own.size) for _, own in interior), default=None),
        jump=jump,
        eaten=eaten,
        lookahead=max([0, *(int(own[-1]) - due(n) for n, own in interior)]),
        furthest=max([0, *(int(own[-1]) - max(due(n), 0) for n, own in enumerate(taps) if own.size)]),
    )


def with_weights(model, seed=None):
    """A copy in double precision with its all-zero weights filled in, or with a seed, with all new weights."""
    model, generator = copy.deepcopy(model).double(), torch.Generator().manual_seed(seed or 0)
    for weight in model.parameters():
        if seed is not None or not weight.any():
            weight.data = torch.randn(weight.shape, generator=generator, dtype=weight.dtype) / 2
    return model


def reads_ahead(function, shape, due, scale=1, dim=-1, out_dim=-1, cuts=None):
    """Whether some output n moves when all the input after sample `due(n)` is replaced."""
    generator = torch.Generator().manual_seed(0)
    x, other = (scale * size * torch.randn(shape, generator=generator, dtype=torch.float64) for size in (1, 4))
    base = _result(function, x).movedim(out_dim, 0)
    for cut in cuts or range(1, shape[dim]):
        changed = torch.cat([x.narrow(dim, 0, cut), other.narrow(dim, cut, shape[dim] - cut)], dim)
        early = [n for n in range(len(base)) if due(n) < cut]
        if _differ(base[early], _result(function, changed).movedim(out_dim, 0)[early]):
            return True
    return False


def mixes_rows(function, shape):
    """Whether, in a batch of two, one row's result depends on the other row."""
    x = torch.randn((3, *shape[1:]), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    base, first_changed, second_changed = (_result(function, x[rows]) for rows in ([0, 1], [2, 1], [0, 2]))
    return _differ(base[1:], first_changed[1:]) or (len(base) > 1 and _differ(base[:1], second_changed[:1]))


def _result(function, x):
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        random.seed(0)
        return function(x.clone())


def _differ(first, second):
    return bool(((first - second).abs() > 1e-10 * (1 + first.abs())).any())
