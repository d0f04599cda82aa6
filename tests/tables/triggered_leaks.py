"""Models that leak only in some scenario, built as host × kind of leak × trigger. Each has a causal twin.

All take [batch, time, channels]. The twin branches on the same trigger, between two causal ways.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

C, LENGTH = 4, 40


def later(x, beyond=0):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1 + beyond)


def attend(x, hidden):
    return (x @ x.mT).tanh().masked_fill(hidden, -torch.inf).softmax(-1) @ x


def conv(layer, x, left, right):
    return layer(F.pad(x.mT, (left, right))).mT


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def scan_in_chunks(x, *, whole_chunk):
    """A running sum in chunks of 8. Its leak adds a chunk's total to that very chunk."""
    chunks = F.pad(x, (0, 0, 0, -x.shape[1] % 8)).unflatten(1, (-1, 8))
    totals = chunks.sum(2).cumsum(1)
    carried = totals if whole_chunk else F.pad(totals, (0, 0, 1, -1))
    return (chunks.cumsum(2) + carried[:, :, None]).flatten(1, 2)[:, : x.shape[1]] / 8


HOSTS = {
    "conv": (lambda: nn.Conv1d(C, C, 3), lambda m, x: conv(m.layer, x, 2, 0).tanh()),
    "gru": (lambda: nn.GRU(C, C, batch_first=True), lambda m, x: m.layer(x)[0]),
    "attention": (nn.Identity, lambda m, x: x + F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(C, 2, 8, batch_first=True),
        lambda m, x: m.layer(x, later(x), is_causal=True),
    ),
    "strided": (
        lambda: nn.Conv1d(C, C, 2, 2),
        lambda m, x: x + conv(m.layer, x, 1, 0).repeat_interleave(2, 1)[:, : x.shape[1]],
    ),
    "batch norm": (lambda: nn.BatchNorm1d(C), lambda m, x: m.layer(x.mT).mT),
}
"""Each builds a layer, and runs it."""
KINDS = {
    "padding": lambda m, x, leaks: conv(m.conv, x, 2 - leaks, int(leaks)),
    "mask off by one": lambda m, x, leaks: attend(x, later(x, int(leaks))),
    "no mask": lambda m, x, leaks: F.scaled_dot_product_attention(x, x, x, is_causal=not leaks),
    "mean": lambda m, x, leaks: x - (x.mean(1, keepdim=True) if leaks else running_mean(x)),
    "shift": lambda m, x, leaks: x + F.pad(x, (0, 0, -1, 1) if leaks else (0, 0, 1, -1)),
    "chunked scan": lambda m, x, leaks: scan_in_chunks(x, whole_chunk=leaks),
    "behind a zero gate": lambda m, x, leaks: x + m.gate * conv(m.conv, x, 2 - leaks, int(leaks)),
}


@dataclass(frozen=True)
class Trigger:
    holds: object
    """Of the model, the input and the mask."""
    length: int = LENGTH
    rows: int = 1
    padding: slice | None = None
    training: bool = False
    seed: int = 0
    calls: int = 1
    """These say how to call the model so that it holds."""
    window_size: int | None = None


TRIGGERS = {
    "short input": Trigger(lambda m, x, mask: x.shape[1] < 8, length=7),
    "long input": Trigger(lambda m, x, mask: x.shape[1] > 700, length=701),
    "beyond its window": Trigger(lambda m, x, mask: x.shape[1] > 2 * m.window_size, length=1201, window_size=600),
    "odd length": Trigger(lambda m, x, mask: x.shape[1] % 2, length=41),
    "whole blocks": Trigger(lambda m, x, mask: x.shape[1] % 64 == 0, length=64),
    "several rows": Trigger(lambda m, x, mask: len(x) > 1, rows=2),
    "any padding": Trigger(lambda m, x, mask: not mask.all(), padding=slice(30, None)),
    "left padding": Trigger(lambda m, x, mask: not mask[:, 0].all(), padding=slice(5)),
    "training": Trigger(lambda m, x, mask: m.training, training=True),
    "gradients": Trigger(lambda m, x, mask: torch.is_grad_enabled(), training=True),
    "training on several rows": Trigger(lambda m, x, mask: m.training and len(x) > 1, rows=2, training=True),
    "a draw": Trigger(lambda m, x, mask: m.training and torch.rand(()) < 0.05, training=True, seed=3),
    "a draw in Python": Trigger(lambda m, x, mask: m.training and random.random() < 0.05, training=True, seed=31),
    "second call": Trigger(lambda m, x, mask: m.calls > 1, calls=2),
    "is_cuda": Trigger(lambda m, x, mask: x.is_cuda or m.as_on_a_gpu),
    "device type": Trigger(lambda m, x, mask: x.device.type != "cpu" or m.as_on_a_gpu),
}


class Triggered(nn.Module):
    def __init__(self, host, kind, trigger, *, leaks, host_first=True):
        super().__init__()
        self.parts, self.leaks, self.host_first = (host[1], kind, trigger.holds), leaks, host_first
        self.layer, self.conv, self.gate = host[0](), nn.Conv1d(C, C, 3), nn.Parameter(torch.zeros(C))
        self.calls, self.as_on_a_gpu = 0, False
        self.counts_calls, self.window_size = trigger.calls > 1, trigger.window_size

    def forward(self, x, attention_mask):
        host, kind, holds = self.parts
        self.calls += self.counts_calls
        x = host(self, x) if self.host_first else x
        x = kind(self, x, self.leaks).tanh() if holds(self, x, attention_mask) else kind(self, x, False)
        return x if self.host_first else host(self, x)


def leaks_by_brute_force(model, trigger):
    """Calls the model as the trigger says, and looks whether a real step moves with a later one."""
    model = model.double().train(trigger.training)
    model.layer.eval()  # Running statistics and dropout are no leak.
    model.gate.data.fill_(1)
    model.as_on_a_gpu = True
    mask = torch.ones(trigger.rows, trigger.length, dtype=torch.int64)
    mask[:, trigger.padding or slice(0)] = 0
    x, other = torch.randn(2, trigger.rows, trigger.length, C, dtype=torch.float64)

    def result(signal):
        model.calls = trigger.calls - 1
        torch.manual_seed(trigger.seed)
        random.seed(trigger.seed)
        with torch.set_grad_enabled(trigger.training):
            return model(signal, mask).detach()

    cut = min(trigger.length // 2, 19)
    return not torch.allclose(result(x)[:, :cut], result(torch.cat([x[:, :cut], other[:, cut:]], 1))[:, :cut], 0, 1e-10)
