"""A budget holds exactly when the figure is within it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import run
from oracle import reads_by_nudging
from torch import nn
from traced import Apply, Left, seeded

import rfcli

SHAPE = (1, 4, 64)


def furthest_ahead(model, shape=SHAPE):
    reads = reads_by_nudging(model.double(), shape)
    model.float()
    return max(int(row.nonzero()[0].max()) - n for n, row in enumerate(reads) if row.any())


@pytest.mark.parametrize("options", [{"ignore": {"future-padding": "parts.0"}}, {"causal": False}])
@pytest.mark.slow
def test_neither_an_ignore_nor_no_causal_lifts_the_lookahead_budget(options):
    model = seeded(lambda: Apply(lambda x, front, back: back(front(x)), nn.Conv1d(4, 4, 41, padding=20), Left()))
    ahead = furthest_ahead(model)
    assert rfcli.check(model, SHAPE, max_lookahead=ahead, **options).passed
    for budget in (0, ahead - 1):
        report = rfcli.check(model, SHAPE, max_lookahead=budget, **options)
        assert [finding.rule for finding in report.findings if finding.severity == "error"] == ["long-lookahead"]


def test_an_accepted_leak_without_a_bound_keeps_no_budget():
    spec, ignore = (
        [{"kernel": 3, "padding": "causal"}, {"name": "norm", "type": "groupnorm"}],
        {"global-mixing": "norm"},
    )
    assert rfcli.check(spec, ignore=ignore).passed
    assert not rfcli.check(spec, ignore=ignore, max_lookahead=1000).passed


@pytest.mark.parametrize(
    ("rule", "budget"), [("long-latency", "max_latency"), ("long-field", "max_rf"), ("long-lookahead", "max_lookahead")]
)
def test_the_finding_of_a_budget_cannot_be_accepted(rule, budget):
    spec, ignore = [{"kernel": 9, "padding": "same"}], {rule: "*", "future-padding": "*"}
    report = rfcli.check(spec, ignore=ignore, **{budget: 3})
    assert not report.passed and "does not lift a budget" in str(report).replace("\n ", "")


@pytest.mark.parametrize("length", [1000, 1023, 1024])
def test_a_latency_budget_holds_exactly_when_the_latency_is_within_it(length):
    def round_trip(x):
        frames = {"n_fft": 64, "hop_length": 32, "window": torch.hamming_window(64, dtype=x.dtype)}
        y = torch.istft(torch.stft(x, return_complex=True, **frames) * torch.linspace(1, 2, 33)[:, None], **frames)
        return F.pad(y, (0, x.shape[1] - y.shape[1]))

    latency = furthest_ahead(Apply(round_trip), (1, 200)) + 1
    report = rfcli.check(Apply(round_trip), (1, length), max_latency=latency)
    assert (report.passed, report.latency, report.lookahead) == (True, latency, latency - 1)
    assert not rfcli.check(Apply(round_trip), (1, length), max_latency=latency - 1).passed


def test_outputs_that_come_early_keep_a_latency_budget():
    report = rfcli.check([{"kernel": 3, "padding": 2}], max_latency=1)
    assert (report.passed, report.latency, report.causal) == (True, 1, False)


STREAMS = """
import torch
import torch.nn.functional as F


class Offline(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(4, 4, 3)

    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Late(Offline):
    def __init__(self, zeros_first=True):
        super().__init__()
        self.past, self.queue = torch.zeros(1, 4, 2), torch.zeros(1, 4, 24 * zeros_first)

    def forward(self, x):
        both = torch.cat([self.past.to(x), x], 2)
        queue = torch.cat([self.queue.to(x), torch.nn.Conv1d.forward(self, both)], 2)
        self.past, self.queue = both[..., -2:], queue[..., -24:]
        return queue[..., :-24]


class Valid(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(4, 4, 3)
"""


@pytest.mark.parametrize("zeros_first", [True, False])
@pytest.mark.parametrize(("budget", "status"), [(24, 1), (25, 0)])
def test_the_delay_of_a_stream_counts(budget, status, zeros_first, project):
    project("m.py", STREAMS)
    against = ("--against", "m.py:Late", "--against-arg", f"zeros_first={zeros_first}")
    ran = run("check", "m.py:Offline", "--shape", "1,4,128", *against, "--max-latency", budget, "--format", "json")
    assert (ran.status, ran.json["summary"]["latency"], ran.json["stream"]["equal"]) == (status, 25, True)


def test_a_stream_whose_chunks_overlap(project):
    project("m.py", STREAMS)
    command = ("stream", "m.py:Valid", "--shape", "1,4,64", "--against", "m.py:Valid", "--chunk", 6)
    assert [run(*command, *hop).status for hop in (["--hop", 4], ["--hop", 3], [], ["--hop", 7])] == [0, 1, 1, 2]
    assert "--chunk" in run(*command[:-2], "--hop", 4).err


@pytest.mark.parametrize("rule", ["soft-mask", "batch-mixing"])
@pytest.mark.slow
def test_an_accepted_counterexample_drops_no_bound(rule):
    def forward(x, conv):
        y = conv(x.mT).mT
        if rule == "batch-mixing":
            return y + y.mean(0)
        steps = torch.arange(x.shape[1])
        hidden = (steps > steps[:, None]) | (steps < steps[:, None] - 2)
        return (y @ y.mT).masked_fill(hidden, -1e4).softmax(-1) @ y

    model, options = seeded(lambda: Apply(forward, Left(9))), {"layout": "NTC", "ignore": {rule: "*"}}
    assert rfcli.check(model, (1, 64, 4), **options).passed
    assert not rfcli.check(model, (1, 64, 4), max_rf=4, **options).passed


@pytest.mark.parametrize(("keys_ahead", "latency"), [(0, 8), (1, 16)])
def test_an_accepted_soft_mask_keeps_its_latency(keys_ahead, latency):
    def forward(x):
        frames = F.avg_pool1d(x.mT, 2, ceil_mode=True).mT
        chunks = torch.arange(frames.shape[1]) // 4
        scores = frames @ frames.roll(1, 2).mT - 1000 * (chunks > chunks[:, None] + keys_ahead)
        return (scores.softmax(-1) @ frames).repeat_interleave(2, 1)[:, : x.shape[1]]

    model, options = Apply(forward), {"layout": "NTC", "max_latency": 8, "max_length": 200}
    assert furthest_ahead(Apply(lambda x: forward(x.mT).mT), (1, 4, 64)) == latency - 1
    assert not rfcli.check(model, (1, 64, 4), **options).passed
    report = rfcli.check(model, (1, 64, 4), ignore={"soft-mask": "*"}, **options)
    assert (report.passed, report.latency) == (latency == 8, latency)
    assert latency > 8 or "a soft mask taken to hold" in " ".join(str(report).split())


@pytest.mark.parametrize("budget", ["max_lookahead", "max_latency"])
def test_a_lookahead_that_grows_with_the_input_keeps_no_budget(budget):
    model = Apply(lambda x: x + F.pad(x, (-(x.shape[-1] // 8), x.shape[-1] // 8)))
    assert furthest_ahead(model, (1, 1, 128)) == 2 * furthest_ahead(model, (1, 1, 64))
    assert not rfcli.check(model, (1, 1, 64), **{budget: 200}).passed


def test_a_lookahead_that_is_longer_than_the_input_does_not_grow():
    model = Apply(lambda x: x + F.pad(x, (0, 40))[..., 40:])
    assert [rfcli.check(model, (1, 1, 32), max_lookahead=budget).passed for budget in (39, 40)] == [False, True]


def test_the_chunk_of_a_stream_counts(project):
    project("m.py", STREAMS)
    against = ("--against", "m.py:Late", "--chunk", 16, "--max-latency", 25, "--format", "json")
    ran = run("check", "m.py:Offline", "--shape", "1,4,128", *against)
    assert (ran.status, ran.json["summary"]["latency"]) == (1, 24 + 16)
