from math import ceil

import pytest
from helpers import errors
from idioms import IDIOMS
from mistakes import MISTAKES
from oracle import mixes_rows, reads_ahead, with_weights
from traced import C, check_model

CASES = MISTAKES | IDIOMS


def brute_force(case, scale=1, length=None, weights=None, training=False, rows=False):
    model, chunk = with_weights(case.model, weights).train(training), case.options.get("chunk", 1)
    shape = (1, C, length or case.length)
    if rows:
        return mixes_rows(model, shape)
    return reads_ahead(model, shape, lambda n: ceil(ceil((n + 1) * case.jump + case.eaten) / chunk) * chunk - 1, scale)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rule])
def test_a_mistake_fails_under_its_rule(name):
    case = CASES[name]
    assert case.shows is None or brute_force(case, **case.shows)
    report = check_model(case.model, (1, C, case.length), **case.options)
    assert {rule for rule, _ in errors(report)} == set(case.rule.split()), report["findings"]
    assert (report["passed"], report["summary"]["causal"]) == (False, None if case.rule == "unknown-op" else False)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.rule])
def test_its_causal_twin_passes_and_is_cross_checked(name):
    case = CASES[name]
    assert not any(brute_force(case, scale, weights=seed) for scale, seed in ((1, None), (100, 1), (0.01, 2)))
    report = check_model(case.model, (1, C, case.length), **case.options)
    assert (report["passed"], report["summary"]["causal"]) == (True, True), report["findings"]
    assert report["cross_check"]["runs"] and not report["cross_check"]["obstacle"]
    assert [one["rule"] for one in report["findings"] if one["severity"] == "warning"] in ([], ["soft-mask"], ["holes"])
