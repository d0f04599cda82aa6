import random
from functools import partial

import pytest
from helpers import check_spec, errors
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of, random_spec

LENGTH = 600


def assert_agrees(layers, size=LENGTH):
    function = partial(forward, layers)
    length = length_function(function, (1, 1, size))
    measured = measure(reads_of_linear(function, size), length, period_of(layers))
    report = check_spec({"input": {"size": size}, "layers": layers})
    summary = report["summary"]
    assert report["layers"][-1]["shape"][-1] == length(size)
    assert (summary["rf"], summary["holes"]) == ([measured.rf], [measured.holes])
    assert summary["jump"] == [float(measured.jump)]
    if measured.rf:
        assert summary["lookahead"] == measured.lookahead
        assert report["passed"] == (not measured.leaks)
        assert bool(errors(report)) == measured.leaks


@pytest.mark.parametrize("seed", range(400))
def test_random_spec_agrees_with_brute_force(seed):
    assert_agrees(random_spec(random.Random(seed)))


@pytest.mark.parametrize("seed", range(40))
def test_a_long_kernel_over_several_phases(seed):
    rng = random.Random(seed)
    spread = {"type": "conv_transpose", "kernel": rng.randint(1, 3), "stride": rng.randint(1, 4), "padding": 0}
    long = {"type": "conv", "kernel": rng.randint(17, 30), "stride": rng.randint(1, 2), "dilation": rng.randint(1, 6)}
    gappy = {"type": "conv", "kernel": 2, "stride": 3, "dilation": 5, "padding": "same"}
    assert_agrees([gappy, spread | {"dilation": 1, "output_padding": 0}, long | {"padding": "same"}][seed % 2 :], 1200)


@pytest.mark.parametrize("seed", range(150))
def test_chunks_budgets_and_skipped_inputs_agree_with_brute_force(seed):
    rng = random.Random(seed)
    layers, chunk, budget = random_spec(rng), rng.choice([1, 2, 3, 4, 6, 8]), rng.choice([0, 1, 3, 8])
    function = partial(forward, layers)
    reads, period = reads_of_linear(function, LENGTH), 24 * period_of(layers)
    measured = measure(reads, length_function(function, (1, 1, LENGTH)), period, chunk)
    report = check_spec({"input": {"size": LENGTH}, "layers": layers}, chunk=chunk, max_lookahead=budget)
    if measured.rf:
        assert report["summary"]["lookahead"] in (measured.lookahead, None)
        assert report["passed"] == (measured.furthest <= budget)
        skips = not reads[:, LENGTH // 2 - 12 : LENGTH // 2 + 12].any(0).all()
        assert skips == any(finding["rule"] == "skipped-input" for finding in report["findings"])
