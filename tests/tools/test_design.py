from fractions import Fraction

import pytest
import yaml
from helpers import run

import rfcli
from rfcli.tools.design.brief import Brief
from rfcli.tools.design.exact import exact_stacks
from rfcli.tools.design.proposals import proposals, spec_of
from rfcli.tools.design.search import reaching_stacks


def every_cost(brief, taps=frozenset([0]), jump=1, cost=(0, 0, 0)):
    """Tries every kernel, stride and dilation on real sets of taps, for one channel."""
    count = brief.residual or 1
    for kernel in brief.kernels if cost[0] + count <= brief.max_layers else ():
        for dilation in range(1, 2 if cost[0] < brief.plain else brief.target + 1):
            wider = taps
            for _ in range(count):
                wider = {tap + index * dilation * jump for tap in wider for index in range(kernel)}
            if len(wider) <= max(wider):
                break
            for stride in (stride for stride in (1, 2) if jump * stride <= min(brief.max_jump, len(wider))):
                macs = Fraction(kernel * (count - 1), jump) + Fraction(kernel, jump * stride)
                after = (cost[0] + count, cost[1] + count * (kernel + 1), cost[2] + macs)
                if len(wider) < brief.target:
                    yield from every_cost(brief, wider, jump * stride, after)
                elif len(wider) == brief.target or not brief.exact:
                    yield after


@pytest.mark.parametrize("target", [2, 7, 10, 16, 21, 28, 37])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "limits",
    [{}, {"max_jump": 4}, {"plain": 2}, {"residual": 2, "max_jump": 2}, {"kernels": (4, 7)}, {"max_layers": 2}],
    ids=str,
)
def test_the_search_finds_what_exhaustive_enumeration_does(target, exact, limits):
    brief = Brief(**{"target": target, "exact": exact, "kernels": (2, 3, 5), "channels": 1, "max_layers": 4} | limits)
    costs = set(every_cost(brief))
    best = {
        cost
        for cost in costs
        if not any(other != cost and all(map(lambda a, b: a <= b, other, cost)) for other in costs)
    }
    found = (exact_stacks if exact else reaching_stacks)(brief)
    assert {(*stack.cost[:2], Fraction(stack.cost.macs, brief.block)) for stack in found} == best


@pytest.mark.parametrize(("target", "layers"), [(243, 5), (244, 6), (300, 6), (10**6, 13)])
def test_kernels_of_3_triple_the_field(target, layers):
    (found,) = run("design", "--target", target, "--kernels", 3, "--format", "json").json["candidates"]
    assert found["layers"] == layers
    assert found["dilations"][:-1] == [3**level for level in range(layers - 1)]


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"exact": True},
        {"max_jump": 12, "strides": (2, 3), "residual": 2},
        {"axes": 2, "residual": 1, "max_jump": 4},
        {"lookahead": 20, "max_jump": 4},
    ],
    ids=str,
)
def test_every_proposal_passes_its_check_at_the_promised_cost(limits):
    brief = Brief(301, (2, 3, 5), **limits)
    for stack in proposals(brief):
        spec = yaml.safe_load(spec_of(brief, stack))
        spec["input"]["size"] = 1440
        report = rfcli.check(spec)
        assert report.passed
        assert {finding.severity for finding in report.findings} <= {"note"}
        assert (report.rf[0], report.jump[0], report.network.params) == (stack.rf, stack.jump, stack.cost.params)
        assert report.network.macs == stack.cost.macs * 1440**brief.axes // brief.block


def test_the_written_spec_passes_with_the_same_target(project):
    assert run("design", "--target", "300ms", "--rate", 1000, "-o", "net.yaml").status == 0
    assert run("check", "net.yaml", "--target", "300ms", "--no-holes").status == 0
    assert run("design", "--target", 9, "-o", "net.yaml").status == 2


def test_an_object_is_fully_seen(project):
    assert run("design", "--object", 150, "-o", "net.yaml").status == 0
    report = run("analyze", "net.yaml", "--object", 150, "--format", "json").json
    assert (report["axes"], report["summary"]["object"]["verdict"]) == (["height", "width"], "fully seen")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-layers", 5], "--max-layers binds: 6 layers are enough"),
        (["--exact"], "--exact binds: without it, 301 fits"),
    ],
)
def test_when_nothing_fits_it_names_the_limit(options, words):
    ran = run("design", "--target", 300, "--kernels", 3, *options)
    assert ran.status == 1
    assert words in ran.words
