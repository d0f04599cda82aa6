import random
from functools import partial

import pytest
from helpers import check_spec, errors
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of, random_spec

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
