"""Models with mistakes that an engineer could make by accident, and their causal twins.

Each takes [batch, 4, time]. A mistake says where brute force shows it, and which rule must report it.
"""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from operations import ALL, band, steps_apart
from torch import nn
from traced import Apply, C, Left, module, over_steps, seeded


@dataclass
class Case:
    model: nn.Module
    rule: str | None = None
    length: int = 64
    options: dict = field(default_factory=dict)
    """For the check."""
    jump: int = 1
    eaten: int = 0
    shows: dict | None = field(default_factory=dict)
    """What brute force needs to see it, such as a `scale`. None for a centered convolution in a rare branch."""

    def __post_init__(self):
        self.model = module(self.model)


class With(nn.Module):
    """Runs `function(self, x)`. Parameters and modules become attributes, and plain tensors buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class ThroughAnFFT(nn.Module):
    """A causal convolution whose rounding errors spread over the whole axis."""

    def forward(self, x):
        size, kernel = 2 * x.shape[-1] + 8, torch.linspace(1, 2, 9)
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(kernel, size))[..., : x.shape[-1]]


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape))


def centered(kernel=3, **options):
    return nn.Conv1d(C, C, kernel, padding=kernel // 2, **options)


def later(x):
    return steps_apart(x, 2) < 0


def scores(x):
    return x.mT @ x


def attend(x, weights):
    return x @ weights.mT


def causal_weights(x):
    return scores(x).masked_fill(later(x), -torch.inf).softmax(-1)


def warming_up(m, x):
    if m.training:
        m.steps += 1
    return x + m.conv(x) if m.steps > 0 else x


def counting(m, x):
    is_warm = bool(m.calls > 2)
    m.calls += 1
    return m.conv(x) if is_warm else x


def cached_mask(m, x):
    if len(m.hidden) != x.shape[-1]:
        m.hidden = later(x)
    return attend(x, scores(x).masked_fill(m.hidden, -torch.inf).softmax(-1))


def own_batch_norm(m, x):
    mean = x.mean((0, 2), keepdim=True) if m.training else m.mean
    if m.training:
        m.mean.lerp_(mean.detach(), 0.1)
    return x - mean


def own_instance_norm(m, x):
    if not m.training:
        return x - m.mean
    m.mean = x.mean(-1, keepdim=True).mean(0, keepdim=True)
    return x - x.mean(-1, keepdim=True)


def to_whole_hops(x, hop=4):
    return F.pad(x, (0, -x.shape[-1] % hop))


def trimmed_evenly(y, x):
    surplus = y.shape[-1] - x.shape[-1]
    return y[..., surplus // 2 : surplus // 2 + x.shape[-1]]


def _values():
    """The values of one run must not be taken for structure."""
    hidden = steps_apart(torch.empty(64), 0) < 0
    loud = {"shows": {"scale": 100}}
    return {
        "tril before a softmax": Case(
            lambda x: attend(x, scores(x.repeat(1, 64, 1)).tril().softmax(-1)), "global-mixing", shows={"scale": 0.1}
        ),
        "scores times the mask": Case(lambda x: attend(x, (scores(x) * ~later(x)).softmax(-1)), "global-mixing"),
        "a bias after the mask": Case(
            With(lambda m, x: attend(x, causal_weights(x) + m.bias), bias=zeros(64, 64)), "global-mixing"
        ),
        "heads mixed after the softmax": Case(
            With(lambda m, x: attend(x, m.mix(causal_weights(x)[:, None])[:, 0]), mix=nn.Conv2d(1, 1, 1)),
            "global-mixing",
        ),
        "a mask that is learned": Case(
            With(lambda m, x: attend(x, (scores(x) + m.mask).softmax(-1)), mask=nn.Parameter(-1e9 * hidden)),
            "unknown-op",
            shows={"weights": 1},
        ),
        "a mask under a tanh": Case(
            lambda x: attend(x, scores(x).masked_fill(later(x), -1e9).tanh().softmax(-1)), "global-mixing"
        ),
        "a mask before a small scale": Case(
            lambda x: attend(x, (scores(x).masked_fill(later(x), -1e4) / 4000).softmax(-1)), "global-mixing"
        ),
        "a mask with the wrong sign": Case(
            lambda x: attend(x, (scores(x) - later(x) * -1e9).softmax(-1)), "global-mixing"
        ),
        "a mask into a sum": Case(lambda x: (scores(x) - 1e9 * later(x)).sum(-1)[:, None], "global-mixing"),
        "a mask that loud scores outgrow": Case(
            lambda x: attend(x, (scores(x) - 1e4 * later(x)).softmax(-1)), "soft-mask", **loud
        ),
        "a fill of -1000 that loud scores outgrow": Case(
            lambda x: attend(x, (scores(x) - 1000 * later(x)).softmax(-1)), "soft-mask", **loud
        ),
        "a fill of -1000 that hides a whole row": Case(
            lambda x: attend(x, scores(x).tanh().masked_fill(~later(x).T, -1000).softmax(-1)), "future-padding"
        ),
        "a fill of -1000, off by one": Case(
            lambda x: attend(x, (scores(x).tanh() - 1000 * later(x).triu(2)).softmax(-1)), "future-padding"
        ),
        "a grid that the input bends": Case(
            lambda x: F.grid_sample(x[:, :, None], x[:, :2].mT[:, None].tanh(), align_corners=False)[:, :, 0],
            "unknown-op",
        ),
        "one system for all the steps": Case(
            lambda x: torch.linalg.solve(x @ x.mT + torch.eye(C, dtype=x.dtype), x), "global-mixing"
        ),
        "a soft mask in fused attention": Case(
            over_steps(lambda x: F.scaled_dot_product_attention(x, x, x, x.new_tensor(-1e4) * ~band(x, ALL))),
            "soft-mask",
            **loud,
        ),
        "an offset beside the future": Case(
            lambda x: torch.stack([x, F.pad(x, (-1, 1))], -1).sub(torch.tensor([0, 2e9])).sum(-1) + 2e9,
            "future-padding",
        ),
        "a branch on a gate": Case(
            With(lambda m, x: x + m.conv(x) if m.gate.abs() > 0 else x, conv=centered(), gate=zeros()), "unknown-op"
        ),
        "a learned delay": Case(
            With(lambda m, x: x.roll(-int(9 * m.delay.abs()), -1), delay=zeros()), "unknown-op", shows={"weights": 2}
        ),
        "a branch after a warm-up": Case(
            With(warming_up, conv=centered(), steps=torch.zeros(())), "unknown-op", shows={"training": True}
        ),
        "a branch on a count of calls": Case(
            With(counting, conv=centered(), calls=torch.zeros(())), "unknown-op", shows=None
        ),
        "a branch on a draw": Case(
            With(lambda m, x: m.conv(x) if torch.rand(()) < 0.01 else x, conv=centered()),
            "future-padding",
            shows=None,
        ),
        "a branch on a draw in Python": Case(
            With(lambda m, x: m.conv(x) if random.random() < 0.2 else x, conv=centered()),
            "future-padding",
            shows=None,
        ),
        "a hard mask": Case(lambda x: attend(x, (scores(x) - 1e30 * later(x)).softmax(-1))),
        "a mask, then a scale": Case(lambda x: attend(x, (scores(x).masked_fill(later(x), -1e30) / 8).softmax(-1))),
        "a mask, then a learned temperature": Case(
            With(
                lambda m, x: attend(x, (scores(x).masked_fill(later(x), -torch.inf) / m.heat.exp()).softmax(-1)),
                heat=zeros(),
            )
        ),
        "a mask with a learned bias": Case(
            With(lambda m, x: attend(x, (scores(x) + (m.bias - 1e30 * later(x))).softmax(-1)), bias=zeros(64, 64))
        ),
        "a mask in a buffer": Case(
            With(lambda m, x: attend(x, scores(x).masked_fill(m.hidden, -torch.inf).softmax(-1)), hidden=hidden)
        ),
        "a mask in the weights' type": Case(
            With(lambda m, x: attend(x, (scores(x) + (-1e30 * later(x)).type_as(m.gain)).softmax(-1)), gain=zeros())
        ),
        "a mask that is cached": Case(With(cached_mask, hidden=torch.zeros(0, 0, dtype=torch.bool))),
        "a mask ANDed with a free one": Case(
            lambda x: attend(x, scores(x).masked_fill(~(~later(x) & (x[:, :1] < 9e9)), -1e30).softmax(-1))
        ),
        "a mask, then a free one": Case(
            lambda x: attend(
                x, scores(x).masked_fill(later(x), -torch.inf).masked_fill(x[:, :1] > 9e9, -1e30).softmax(-1)
            )
        ),
        "a soft mask on bounded scores": Case(lambda x: attend(x, (scores(x).tanh() - 1e4 * later(x)).softmax(-1))),
        "dropout on the weights": Case(With(lambda m, x: attend(x, m.drop(causal_weights(x))), drop=nn.Dropout())),
    }


def _lengths():
    """One length must not be taken for all."""
    position = nn.Parameter(torch.randn(64))
    return {
        "resized back": Case(
            Apply(lambda x, conv: F.interpolate(conv(x), x.shape[-1]), nn.Conv1d(C, C, 9)), "upsample-lookahead"
        ),
        "pooled back": Case(
            Apply(lambda x, conv: F.adaptive_avg_pool1d(conv(x), x.shape[-1]), nn.Conv1d(C, C, 9)), "upsample-lookahead"
        ),
        "resized to a skip": Case(
            Apply(lambda x, conv: x + F.interpolate(conv(x), x.shape[-1]), Left(4, stride=4)),
            "upsample-lookahead",
            shows={"length": 65},
        ),
        "resized to a skip, on long input only": Case(
            Apply(lambda x, conv: F.interpolate(conv(x), x.shape[-1]) if x.shape[-1] > 300 else x, Left(4, stride=4)),
            "upsample-lookahead",
            length=320,
            shows={"length": 321},
        ),
        "surplus trimmed evenly": Case(
            Apply(lambda x, conv: trimmed_evenly(conv(x).repeat_interleave(8, -1), x), Left(8, stride=8)),
            "future-padding",
            shows={"length": 65},
        ),
        "cut to whole frames": Case(
            Apply(lambda x, conv: conv(x)[..., : x.shape[-1] // 16 * 16], centered(5)), "future-padding", length=72
        ),
        "cut to a fixed length": Case(Apply(lambda x, conv: conv(x)[..., :40], centered(5)), "future-padding"),
        "cut in a model of one length": Case(
            With(lambda m, x: (m.conv(x) + m.position)[..., :-8], conv=centered(5), position=position), "future-padding"
        ),
        "the last steps": Case(Apply(lambda x, conv: conv(x)[..., -48:], Left()), "future-padding"),
        "a transposed convolution to a fixed length": Case(
            Apply(lambda x, down, up: up(down(x))[..., :32], nn.Conv1d(C, C, 4, 4), nn.ConvTranspose1d(C, C, 4, 4)),
            "upsample-lookahead",
        ),
        "a reshape for a transpose": Case(
            over_steps(lambda x, rnn: rnn(x)[0].reshape(len(x), C, -1).mT, nn.GRU(C, C, batch_first=True)), "unknown-op"
        ),
        "a reshape for a pixel shuffle": Case(
            Apply(lambda x, conv: conv(x).reshape(len(x), 1, -1), Left()), "unknown-op", jump=1 / 4
        ),
        "resized to a skip, in whole chunks": Case(
            Apply(lambda x, conv: x + F.interpolate(conv(x), x.shape[-1]), Left(4, stride=4)), options={"chunk": 4}
        ),
        "surplus cut off the end": Case(
            Apply(lambda x, conv: conv(x).repeat_interleave(8, -1)[..., : x.shape[-1]], Left(8, stride=8)), length=61
        ),
        **{
            f"padded to whole hops from {length}": Case(
                Apply(lambda x, conv: conv(to_whole_hops(x)), nn.Conv1d(C, C, 4, 4)), length=length, jump=4
            )
            for length in (64, 65, 66)
        },
        "padded to whole hops, with a crop": Case(
            Apply(lambda x, a, b: b(to_whole_hops(a(x)[..., :-4])), nn.Conv1d(C, C, 5, padding=4), Left(4, stride=4)),
            jump=4,
        ),
        "padding cropped in a model of one length": Case(
            With(
                lambda m, x: m.valid(m.conv(x + m.position)[..., :-2]),
                conv=nn.Conv1d(C, C, 3, padding=2),
                valid=nn.Conv1d(C, C, 4),
                position=position,
            ),
            eaten=3,
        ),
        "centered, then cropped by as much": Case(Apply(lambda x, conv: conv(x)[..., :-2], centered(5)), eaten=2),
    }


def _modes():
    """One mode and one row must not be taken for all."""
    trains, rows = {"shows": {"training": True}}, {"shows": {"rows": True}}
    return {
        "padded for training": Case(
            With(lambda m, x: m.conv(F.pad(x, (1, 1) if m.training else (2, 0))), conv=nn.Conv1d(C, C, 3)),
            "training-leak",
            **trains,
        ),
        "masked only for inference": Case(
            With(lambda m, x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT, is_causal=not m.training).mT),
            "training-leak",
            **trains,
        ),
        "centered on each clip in training": Case(
            With(lambda m, x: x - x.mean(-1, keepdim=True) if m.training else x + 0), "training-leak", **trains
        ),
        "filled with the mean in training": Case(
            With(lambda m, x: x.where(torch.arange(x.shape[-1]) % 4 > 0, x.mean()) if m.training else x + 0),
            "training-leak batch-mixing",
            **trains,
        ),
        "rows blended in training": Case(
            With(lambda m, x: x + x.roll(1, 0) if m.training else x + 0),
            "batch-mixing",
            shows={"rows": True, "training": True},
        ),
        "batch_first forgotten": Case(over_steps(lambda x, rnn: rnn(x)[0], nn.LSTM(C, C)), "batch-mixing", **rows),
        "attention without batch_first": Case(
            over_steps(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(C, 2)), "batch-mixing", **rows
        ),
        "a softmax over the batch": Case(lambda x: x.softmax(0), "batch-mixing", **rows),
        "rows laid end to end": Case(
            Apply(lambda x, conv: conv(x.transpose(0, 1).flatten(1)).view(C, len(x), -1).transpose(0, 1), Left()),
            "batch-mixing future-padding",
            **rows,
        ),
        "repeat for repeat_interleave": Case(
            lambda x: (x.flatten(0, 1) * x[:, 0].repeat(C, 1)).view(x.shape), "batch-mixing", **rows
        ),
        "a hint against the mask": Case(
            over_steps(
                lambda x, layer: layer(x, ~band(x, ALL, 1), is_causal=True),
                nn.TransformerEncoderLayer(C, 2, 8, batch_first=True),
            ),
            "cross-check",
        ),
        "norms that track": Case(nn.Sequential(nn.BatchNorm1d(C, momentum=None), Left(), nn.Dropout())),
        "a batch norm by hand": Case(With(own_batch_norm, mean=torch.zeros(1, C, 1))),
        "an instance norm by hand": Case(With(own_instance_norm, mean=torch.zeros(1, C, 1))),
        "channels folded into the batch": Case(
            Apply(lambda x, conv: conv(x.flatten(0, 1)[:, None]).view(x.shape), Left(channels=(1, 1)))
        ),
    }


def _heads():
    """A network's body must not be taken for a head."""
    position = nn.Parameter(torch.randn(64))

    def filtered(x):
        return torch.fft.irfft(torch.fft.rfft(x) * torch.linspace(1, 0, x.shape[-1] // 2 + 1), x.shape[-1])

    return {
        "a filter, then a score per frame": Case(
            Apply(lambda x, a, b: b(filtered(a(x))), Left(), Left(stride=2, channels=(C, 1))), "global-mixing", jump=2
        ),
        "a filter, then every other sample": Case(
            Apply(lambda x, conv: filtered(conv(x))[:, :1, ::2], Left()), "global-mixing", jump=2
        ),
        "a dense layer, then a window": Case(
            nn.Sequential(Left(), nn.Linear(64, 64), Left(stride=2, channels=(C, 1))), "global-mixing", jump=2
        ),
        "a dense layer, then a recurrence": Case(
            With(
                lambda m, x: m.rnn(m.mix(m.conv(x) + m.position).mT)[0].mT,
                conv=Left(),
                mix=nn.Linear(64, 32),
                rnn=nn.GRU(C, 1, batch_first=True),
                position=position,
            ),
            "global-mixing",
            jump=2,
        ),
        "a dense layer alone": Case(nn.Sequential(nn.Conv1d(C, 1, 1), nn.Linear(64, 32)), "global-mixing", jump=2),
    }


def _arguments():
    """No argument may be passed over."""

    def aligned(x):
        options = {"window": x.new_ones(4), "center": False, "return_complex": True, "align_to_window": True}
        return torch.stft(F.pad(x[:, 0], (1, 2)), 8, 1, 4, **options).abs()

    return {
        "a window that is aligned": Case(aligned, "unknown-op"),
        "edges from the clip": Case(lambda x: torch.bucketize(x, x[0, 0].sort().values).to(x.dtype), "unknown-op"),
        "a one-hot of open width": Case(
            lambda x: F.one_hot(x[:, 0].abs().long()).to(x.dtype).mean(-1)[:, None], "unknown-op"
        ),
    }


MISTAKES = {
    name: case for table in (_values, _lengths, _modes, _heads, _arguments) for name, case in seeded(table).items()
}
