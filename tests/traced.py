"""Holds a traced model against brute force."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from helpers import errors
from oracle import length_function, measure, reads_by_nudging
from torch import nn

import rfcli
from rfcli.analysis import analyse
from rfcli.model.options import TraceOptions
from rfcli.project.jobs import Job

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


def traced(model, shape=(1, C, 64)):
    return Job(module(model), TraceOptions.of(shape)).load().network


def check_model(model, *shapes, layout=None, **options):
    shapes = shapes or [(1, C, 64)]
    layout = layout or {2: "NT", 3: "NCT", 4: "NCHW", 5: "NCDHW"}[len(shapes[0])]
    options = options if "T" in str(layout) else {"causal": False} | options
    return rfcli.check(module(model), shapes, layout=layout, **options).to_dict()


def assert_agrees(model, shape=(1, C, 64), period=12, axis=0, dim=-1):
    """Holds the numbers and the verdict against brute force. Returns the summary."""
    model = copy.deepcopy(module(model)).double().eval()
    report = check_model(model, shape)
    summary, shape = report["summary"], (shape[0], *report["input"])
    assert summary["reach"][axis] != "unknown", report["findings"]
    network, reads = traced(model, shape), reads_by_nudging(model, shape, dim, dim)
    if summary["reach"][axis] == "global":
        assert reads[: len(reads) // 2 + 1, shape[dim] // 2 + FAR :].any(), "called global, but reads nothing far ahead"
        assert not report["passed"] or network.time_axis != axis
        return summary
    measured = measure(reads, length_function(model, shape, dim, dim), period)
    assert_window_agrees(network, summary, reads, measured, axis)
    if summary["reach"][axis] == "past":
        assert np.ptp(np.flatnonzero(reads[len(reads) // 2])) > FAR, "called past, but reads nothing far back"
    if network.time_axis == axis:
        assert report["passed"] == (not measured.leaks), report["findings"]
        assert bool(errors(report)) == measured.leaks
    return summary


def assert_window_agrees(network, summary, reads, measured, axis=0):
    """Behind a scan the window has no start to measure, but within it, just the taps are read."""
    assert summary["jump"][axis] == float(measured.jump)
    field = analyse(network).fields[network.outputs[0].layer][axis]
    is_local = summary["reach"][axis] == "local"
    if is_local:
        assert (summary["rf"][axis], summary["holes"][axis]) == (measured.rf, measured.holes)
    for n in range(len(reads) // 2, len(reads) // 2 + 4):
        if (read := np.flatnonzero(reads[n])).size:
            taps = field.taps(n)
            window = [taps.first + i for i in range(taps.width) if not taps.gaps >> i & 1]
            last = taps.last if summary["lookahead"] is None else read[-1]  # A scan may carry a border's leak on.
            assert window == [t for t in read if is_local or taps.first <= t <= last]
    if network.time_axis == axis:
        assert summary["lookahead"] == measured.lookahead or (summary["lookahead"] is None and measured.lookahead > 1)


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()
