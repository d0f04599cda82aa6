"""Holds a traced model against brute force."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from helpers import checked, errors
from oracle import length_function, measure, reads_by_nudging
from torch import nn

from rfcli.analysis import analyse
from rfcli.trace import trace_model
from rfcli.tracing_options import TraceOptions

C = 4
FAR = 16
"""A random RNN forgets a nudge, to the last bit, after a few dozen steps."""


class Apply(nn.Module):
    """Runs `function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Left(nn.Conv1d):
    def __init__(self, kernel=3, dilation=1, stride=1, mode="constant", channels=(C, C)):
        super().__init__(*channels, kernel, stride, dilation=dilation)
        self.mode = mode

    def forward(self, x):
        return super().forward(F.pad(x, ((self.kernel_size[0] - 1) * self.dilation[0], 0), self.mode))


def over_steps(function, *parts):
    """Runs `function` on [batch, time, channels]."""
    return Apply(lambda x, *own: function(x.transpose(1, 2), *own).transpose(1, 2), *parts)


def module(thing):
    return thing if isinstance(thing, nn.Module) else Apply(thing)


def traced(model, *shapes, layout=(), dtype=()):
    return trace_model(module(model), TraceOptions.of(shapes or (1, C, 64), layout, dtype))


def check_model(model, *shapes, **options):
    return checked(traced(model, *shapes, **options))


def assert_agrees(model, shape=(1, C, 64), period=12, axis=0, dim=-1):
    """The analysis is right or unknown. Returns its summary, so that a test can rule out unknown."""
    model = copy.deepcopy(module(model)).double().eval()
    network = traced(model, shape)
    report = checked(network)
    summary = report["summary"]
    reach = summary["reach"][axis]
    if reach == "unknown":
        assert not report["passed"]
        return summary
    reads = reads_by_nudging(model, shape, dim, dim)
    middle = np.flatnonzero(reads[len(reads) // 2])
    if reach == "global":
        assert reads[: len(reads) // 2 + 1, shape[dim] // 2 + FAR :].any(), "called global, but reads nothing far ahead"
        assert not report["passed"] or network.time_axis != axis
        return summary
    length = length_function(model, shape, dim, dim)
    measured = measure(reads, length, period)
    assert summary["jump"][axis] == float(measured.jump)
    if reach == "past":
        assert middle[-1] - middle[0] > FAR, "called past, but reads nothing far back"
    else:
        assert (summary["rf"][axis], summary["holes"][axis]) == (measured.rf, measured.holes)
        field = analyse(network).fields[network.outputs[0].layer][axis]
        if middle.size:
            taps = field.taps(len(reads) // 2)
            assert (taps.first, taps.last) == (middle[0], middle[-1])
    if network.time_axis == axis:
        assert summary["lookahead"] == measured.lookahead or (summary["lookahead"] is None and measured.lookahead > 1)
        assert report["passed"] == (not measured.leaks)
        assert bool(errors(report)) == measured.leaks
    return summary


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()
