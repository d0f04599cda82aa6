"""Random models for each question, and brute force that answers it. About half of them break their rule."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from traced import Apply

C = 3


def reads(function, inputs, index=0, dims=(-1,)):
    """[n, t]: whether output position n moves with position t of one input. Positions run row by row over `dims`."""
    with torch.no_grad():
        base, signal = function(*inputs), inputs[index]
        sizes, columns = [signal.shape[dim] for dim in dims], []
        for position in np.ndindex(*sizes):
            nudged = signal.clone()
            nudged[(..., *position)] += torch.randn(signal.shape[: -len(dims)], dtype=signal.dtype)
            moved = function(*inputs[:index], nudged, *inputs[index + 1 :]) != base
            columns.append(moved.flatten(-len(dims)).flatten(0, -2).any(0))
    return torch.stack(columns, 1).numpy()


def delayed(x, steps):
    return F.pad(x, (max(steps, 0), max(-steps, 0)))[..., max(-steps, 0) :][..., : x.shape[-1]]


def attended(x, ahead):
    """Attention along the last dimension. Below 0, the query is delayed with the keys."""
    rows = delayed(x, max(-ahead, 0)).mT
    hidden = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).triu(1 + max(ahead, 0))
    return F.scaled_dot_product_attention(rows.tanh(), rows, rows, ~hidden).mT


def over_steps(rng):
    """A block on [batch, channels, steps]."""
    shift = rng.choice([0, 0, 0, 0, 1, 1, -1])
    return rng.choice(
        [
            lambda: Apply(lambda x, conv: conv(F.pad(delayed(x, shift), (2, 0))).tanh(), nn.Conv1d(C, C, 3)),
            lambda: Apply(lambda x, gru: gru(delayed(x, shift).mT)[0].mT, nn.GRU(C, C, batch_first=True)),
            lambda: Apply(lambda x: attended(x, -shift)),
            lambda: Apply(lambda x: delayed(x, shift).cumsum(-1).sin()),
            lambda: Apply(lambda x: delayed(x, shift).sin()),
        ]
    )()


class Masked(nn.Conv2d):
    def __init__(self, mask, dilation=1):
        super().__init__(C, C, 3, padding=dilation, dilation=dilation)
        self.register_buffer("mask", torch.tensor(mask).view(3, 3))

    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x).tanh()


def shifted_stacks(down, right):
    def run(x, vertical, horizontal):
        above = vertical(F.pad(x, (1, 1, 1 + down, -down)))
        return (above + horizontal(F.pad(x, (1 + right, -right)))).tanh()

    return Apply(run, nn.Conv2d(C, C, (2, 3)), nn.Conv2d(C, C, (1, 2)))


def over_pixels(rng):
    taps = rng.choice([4, 4, 5, 5, 5, 6])
    return rng.choice(
        [
            lambda: Masked([1] * taps + [0] * (9 - taps), rng.choice([1, 2])),
            lambda: shifted_stacks(rng.choice([1, 1, 1, 1, 0]), rng.choice([0, 1])),
            lambda: Apply(lambda x, block: block(x.flatten(2)).view_as(x), over_steps(rng)),
        ]
    )()


def stack(rng, block):
    """Two or three blocks, some with a shortcut around them."""
    blocks = (block(rng) for _ in range(rng.choice([2, 3])))
    return nn.Sequential(
        *(Apply(lambda x, inner: x + inner(x), each) if rng.random() < 0.25 else each for each in blocks)
    )


def denoiser(rng):
    ring = [1, 1, 1, 1, 0, 1, 1, 1, 1]
    later = (Masked([1] * 9, rng.choice([1, 2, 2, 2, 3])) for _ in range(rng.choice([1, 2])))
    return nn.Sequential(Masked(ring, rng.choice([1, 1, 1, 2])), *later)


def two_signals(rng, rate):
    """Takes sound, and lips with a step for each `rate` samples."""

    def run(sound, of_sound, of_lips, lips):
        return of_sound(sound) + of_lips(lips).repeat_interleave(rate, -1)

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.sound, self.lips = (
                nn.Sequential(nn.ConstantPad1d((1, 0), 0), nn.Conv1d(C, C, 2)),
                stack(rng, over_steps),
            )

        def forward(self, sound, lips):
            return run(sound, self.sound, self.lips, lips)

    return Both()


def forecaster(rng, history, horizon):
    end = rng.choice([history, history, history, history + 1, history + horizon])
    statistic = rng.choice(
        [lambda x: x.mean(-1, keepdim=True), lambda x: x.std(-1, keepdim=True), lambda x: x[..., -1:]]
    )

    def run(x, body, dense):
        return dense(body(x - statistic(x[..., :end]))[..., :history])

    return Apply(run, stack(rng, over_steps), nn.Linear(history, horizon))


class Encoder(nn.Module):
    """Blocks on a masked signal, each of which may forget the mask."""

    def __init__(self, rng):
        super().__init__()
        self.kinds = [(rng.choice(["conv", "attention", "mean", "sum"]), rng.random() < 0.75) for _ in range(2)]
        self.convs = nn.ModuleList(nn.Conv1d(C, C, 3, padding=1) for _ in self.kinds)

    def forward(self, x, attention_mask):
        for (kind, is_masked), conv in zip(self.kinds, self.convs):
            real = attention_mask[:, None].bool() | (not is_masked)
            if kind == "attention":
                x = F.scaled_dot_product_attention(x.mT, x.mT, x.mT, real).mT
            elif kind == "mean":
                x = x - (x * real).sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
            else:
                x = conv(x * real) if kind == "conv" else (x * real).cumsum(-1).cos()
        return x


def padding_matters(model, side, length=16, real=11):
    x, steps = torch.randn(1, C, length, dtype=torch.float64), slice(real) if side == "right" else slice(-real, None)
    mask = torch.zeros(1, length, dtype=torch.int64)
    mask[:, steps] = 1
    with torch.no_grad():
        return not torch.allclose(model(x, mask)[..., steps], model(x[..., steps], mask[:, steps]), 0, 1e-12)
