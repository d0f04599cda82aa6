"""Random models under each question, against brute force; and breaches that only some scenario shows."""

import copy
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_questions import (
    C,
    Encoder,
    Masked,
    delayed,
    denoiser,
    forecaster,
    over_pixels,
    over_steps,
    padding_matters,
    reads,
    stack,
    two_signals,
)
from torch import nn

import rfcli
from rfcli.gate import question_judges, question_witnesses, taint_witness

SEEDS = range(3 * int(os.environ.get("RFCLI_LEAKS", 4)))
BRIEF = {"max_length": 40}


def built(seed, build):
    """Returns the model, and a copy in double precision for brute force."""
    torch.manual_seed(seed)
    model = build(random.Random(seed))
    return model, copy.deepcopy(model).double().eval()


def noise(*shape):
    return torch.randn(1, C, *shape, dtype=torch.float64)


def assert_verdict(report, holds):
    assert report.passed == holds, report
    assert not any(finding.rule == "unknown-op" for finding in report.findings) or not holds, report


@pytest.fixture(autouse=True)
def own_random_numbers():
    with torch.random.fork_rng([]):
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_the_own_step(seed):
    model, double = built(seed, lambda rng: stack(rng, over_steps))
    measured = reads(double, [noise(16)])
    is_strict = not np.triu(measured).any()
    assert_verdict(rfcli.check(model, (1, C, 16), layout="NCT", max_lookahead=-1, **BRIEF), is_strict)
    is_exact = is_strict and measured.diagonal(-1).all()
    assert_verdict(rfcli.check(model, (1, C, 16), layout="NCT", lookahead=-1, **BRIEF), is_exact)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("budget", [0, -1])
def test_raster_order(seed, budget):
    model, double = built(seed, lambda rng: stack(rng, over_pixels))
    holds = not np.triu(reads(double, [noise(7, 7)], dims=(-2, -1)), 1 + budget).any()
    report = rfcli.check(model, (1, C, 7, 7), order="raster", max_lookahead=budget)
    assert_verdict(report, holds)
    assert holds or report.findings[0].rule in ("own-step", "raster-leak")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_blind_spot(seed):
    model, double = built(seed, denoiser)
    holds = not reads(double, [noise(9, 9)], dims=(-2, -1)).diagonal().any()
    assert_verdict(rfcli.check(model, (1, C, 9, 9), blind_spot=True), holds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slower_signal(seed):
    rate = 2 + seed % 3
    model, double = built(seed, lambda rng: two_signals(rng, rate))
    outputs, steps = reads(double, [noise(12 * rate), noise(12)], 1).nonzero()
    ahead = max(0, (steps - ((outputs + 1) // rate - 1)).max())
    shapes = {"sound": (1, C, 12 * rate), "lips": (1, C, 12)}
    report = rfcli.check(model, shapes, layout=["NCT", "NCT"], **BRIEF)
    assert_verdict(report, ahead == 0)
    assert (report.causal, report.to_dict()["signals"][1]["lookahead"]) == (ahead == 0, ahead)
    assert rfcli.check(model, shapes, layout=["NCT", "NCT"], max_lookahead={"lips": ahead}, max_length=12 * rate)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_horizon(seed):
    model, double = built(seed, lambda rng: forecaster(rng, 12, 4))
    holds = not reads(double, [noise(16)])[:, 12:].any()
    assert_verdict(rfcli.check(model, (1, C, 16), layout="NCT", horizon=4, **BRIEF), holds)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(seed, side):
    model, double = built(seed, Encoder)
    shapes = {"x": (1, C, 16), "attention_mask": (1, 16)}
    report = rfcli.check(model, shapes, layout={"x": "NCT"}, causal=False, padded=side, **BRIEF)
    assert_verdict(report, not padding_matters(double, side))


class Triggered(nn.Module):
    """Breaks its rule only where the trigger holds. Its twin has the same branch, and keeps the rule."""

    def __init__(self, run, trigger, *, leaks):
        super().__init__()
        self.run, self.trigger, self.leaks, self.calls = run, trigger, leaks, 0
        self.ring, self.full = Masked([1, 1, 1, 1, 0, 0, 0, 0, 0]), Masked([1] * 9)

    def forward(self, x, lengths=None):
        self.calls += 1
        if self.trigger(self, x):
            return self.run(self, x, lengths, self.leaks).tanh()
        return self.run(self, x, lengths, False)


def pooled(x, lengths, leaks):
    real = torch.arange(x.shape[-1]) < lengths[:, None, None]
    return (x * real).sum(-1) / (x.shape[-1] if leaks else lengths[:, None])


SERIES, IMAGE = {"x": (1, C, 16)}, {"x": (1, C, 8, 8)}
QUESTIONS = {
    "own step": (lambda m, x, _, leaks: delayed(x, 1 - leaks), SERIES, {"max_lookahead": -1}),
    "exact": (lambda m, x, _, leaks: delayed(x, 1 + leaks), SERIES, {"lookahead": -1}),
    "horizon": (lambda m, x, _, leaks: x[..., : leaks - 4].mean(-1), SERIES, {"horizon": 4}),
    "raster": (lambda m, x, _, leaks: (m.full if leaks else m.ring)(x), IMAGE, {"order": "raster"}),
    "blind spot": (lambda m, x, _, leaks: (m.full if leaks else m.ring)(x), IMAGE, {"blind_spot": True}),
    "padding": (
        lambda m, x, n, leaks: pooled(x, n, leaks),
        SERIES | {"lengths": (1,)},
        {"padded": "right", "causal": False},
    ),
}
TRIGGERS = {
    "an odd size": lambda m, x: x.shape[-1] % 2,
    "a larger size": lambda m, x: x.shape[-1] > 16 or (x.dim() == 4 and x.shape[-1] > 8),
    "several rows": lambda m, x: len(x) > 1,
    "training": lambda m, x: m.training,
    "a draw": lambda m, x: m.training and random.random() < 0.05,
    "a second call": lambda m, x: m.calls > 1,
    "a GPU": lambda m, x: x.is_cuda,
}


@pytest.mark.parametrize("trigger", TRIGGERS)
@pytest.mark.parametrize("question", QUESTIONS)
def test_a_breach_in_one_scenario_fails_and_its_twin_passes(question, trigger):
    run, shapes, options = QUESTIONS[question]
    layout = {"x": "NCT" if len(shapes["x"]) == 3 else "NCHW"}
    leaky, twin = (Triggered(run, TRIGGERS[trigger], leaks=leaks) for leaks in (True, False))
    report = rfcli.check(leaky, shapes, layout=layout, **options, **BRIEF)
    if (question, trigger) == ("padding", "a draw"):
        assert "padding not judged in training mode" in " ".join(str(report).split())
        return
    assert not report.passed, report
    # A row alone takes the other branch, so the twin's results differ too.
    is_fair = question != "padding" or trigger in ("training", "a second call", "a GPU")
    assert rfcli.check(twin, shapes, layout=layout, **options, **BRIEF).passed == is_fair


@pytest.mark.parametrize(
    ("owner", "name", "question"),
    [
        (taint_witness, "trace_taints", "raster"),
        (taint_witness, "trace_taints", "padding"),
        (question_witnesses, "cross_check", "horizon"),
        (question_witnesses, "breach_of", "own step"),
        (question_judges, "PaddedCall", "padding"),
    ],
)
def test_an_error_in_rfcli_leaves_the_answer_unknown(owner, name, question, monkeypatch):
    def broken(*args, **kwargs):
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr(owner, name, broken)
    run, shapes, options = QUESTIONS[question]
    layout = {"x": "NCT" if len(shapes["x"]) == 3 else "NCHW"}
    report = rfcli.check(Triggered(run, lambda m, x: False, leaks=False), shapes, layout=layout, **options, **BRIEF)
    assert not report.passed
    assert "rfcli itself failed with ZeroDivisionError" in " ".join(str(report).split())


def test_a_breach_behind_weights_that_are_all_zeros_fails():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(C, 1))

        def forward(self, x):
            return F.pad(x, (1, -1)) + self.gate * x

    report = rfcli.check(Gated(), (1, C, 16), layout="NCT", max_lookahead=-1, **BRIEF)
    assert [(finding.rule, finding.layer) for finding in report.findings] == [("own-step", "add")]
