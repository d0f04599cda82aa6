import random
from dataclasses import replace
from functools import partial

import pytest
from helpers import check_spec, checked, errors, spec_network
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of, random_spec

from rfcli.analysis import analyse
from rfcli.analysis.blame import overruns
from rfcli.rules.fixes import repadded

LENGTH = 600


def assert_agrees(layers):
    function = partial(forward, layers)
    length = length_function(function, (1, 1, LENGTH))
    measured = measure(reads_of_linear(function, LENGTH), length, period_of(layers))
    report = check_spec({"input": {"size": LENGTH}, "layers": layers})
    summary = report["summary"]
    assert report["layers"][-1]["shape"][-1] == length(LENGTH)
    assert (summary["rf"], summary["holes"]) == ([measured.rf], [measured.holes])
    assert summary["jump"] == [float(measured.jump)]
    if measured.rf:
        assert summary["lookahead"] == measured.lookahead
        assert report["passed"] == (not measured.leaks)
        assert bool(errors(report)) == measured.leaks


@pytest.mark.parametrize("seed", range(400))
def test_random_spec_agrees_with_brute_force(seed):
    assert_agrees(random_spec(random.Random(seed)))


@pytest.mark.parametrize("seed", range(100))
def test_the_offered_paddings_remove_the_lookahead(seed):
    rng = random.Random(seed)
    layers = [
        {"kernel": rng.randint(2, 5), "stride": rng.randint(1, 2), "padding": [rng.randint(0, 3), rng.randint(1, 3)]}
        if index == 0 or rng.random() < 0.7
        else {"type": "crop", "amount": [0, 1]}
        for index in range(rng.randint(1, 6))
    ]
    network = spec_network([*layers, {"kernel": 3, "padding": [0, 20]}])
    timing = analyse(network).timing
    fixed = list(network.layers)
    for overrun in overruns(timing, len(fixed) - 1):
        edge = replace(overrun.edge, steps=(repadded(timing, overrun),))
        fixed[overrun.layer] = replace(fixed[overrun.layer], edges=(edge,))
    assert not checked(network)["passed"]
    assert checked(replace(network, layers=tuple(fixed)))["passed"]
