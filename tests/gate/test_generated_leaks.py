"""Generated models that leak only in some scenario, and checks in which a run goes wrong."""

import copy
import os
from itertools import count

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from traced import seeded
from triggered_leaks import HOSTS, KINDS, LENGTH, TRIGGERS, C, Triggered, leaks_by_brute_force

import rfcli
from rfcli.gate import probe_witness, runs, trace_witness

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("RFCLI_LEAKS", 4))
"""For each trigger."""
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def check(model):
    return rfcli.check(model, {"x": (1, LENGTH, C), "attention_mask": (1, LENGTH)}, layout={"x": "NTC"})


def built(host, kind, trigger, model=Triggered, **options):
    return seeded(lambda: model(HOSTS[host], KINDS[kind], TRIGGERS[trigger], **options))


@pytest.mark.parametrize("trigger", TRIGGERS)
@settings(SEEDED, max_examples=EXAMPLES)
@given(host=st.sampled_from(list(HOSTS)), kind=st.sampled_from(list(KINDS)), host_first=st.booleans())
def test_every_leak_fails_and_its_twin_passes(trigger, host, kind, host_first):
    for leaks in (True, False):
        model = built(host, kind, trigger, leaks=leaks, host_first=host_first)
        with torch.random.fork_rng([]):
            assert leaks_by_brute_force(copy.deepcopy(model), TRIGGERS[trigger]) == leaks
        report = check(model)
        assert (report.passed, report.causal) == (not leaks, not leaks), report


class Faltering(Triggered):
    def forward(self, x, attention_mask):
        if next(self.turns) == self.fails_in:  # No run puts an iterator back.
            raise RuntimeError("a passing fault")
        return super().forward(x, attention_mask)


@pytest.mark.parametrize("trigger", ["odd length", "second call"])
def test_a_leak_does_not_pass_whichever_run_raises(trigger):
    model = built("conv", "padding", trigger, Faltering, leaks=True)

    def verdict(fails_in):
        model.turns, model.fails_in = count(), fails_in
        options = {"layout": {"x": "NTC"}, "min_length": 7, "max_length": 8}
        try:
            return rfcli.check(model, {"x": (1, 8, C), "attention_mask": (1, 8)}, **options).passed
        except rfcli.RfcliError:
            return False

    assert not verdict(-1)
    every_run = range(next(model.turns))
    assert len(every_run) > 50 and not any(map(verdict, every_run))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(runs, "path_of"), (runs, "trace_layers"), (trace_witness, "trace_rows"), (probe_witness, "cross_check")],
)
def test_an_error_in_rfcli_leaves_a_causal_model_unknown(owner, name, monkeypatch):
    def broken(*args):
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr(owner, name, broken)
    report = check(built("conv", "padding", "training", leaks=False))
    assert (report.passed, report.causal) == (False, None)
    assert "rfcli itself failed with ZeroDivisionError" in " ".join(str(report).split())
