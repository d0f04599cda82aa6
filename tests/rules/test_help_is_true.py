"""Each offered fix is applied to the spec, and the result is measured on real PyTorch operators."""

import random
import re
from functools import partial

import pytest
import yaml
from helpers import CONFIGS, check_spec
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of, random_spec

import rfcli

LENGTH = 600


def measured(layers):
    function = partial(forward, layers)
    return measure(reads_of_linear(function, LENGTH), length_function(function, (1, 1, LENGTH)), period_of(layers))


def named(layers, prefix="n"):
    """Gives each entry a name, and returns by name the list that holds it."""
    homes = {}
    for index, layer in enumerate(layers):
        layer["name"] = f"{prefix}{index}"
        homes[layer["name"]] = layers
        for branch, body in enumerate(layer.get("branches") or [layer.get("residual", [])]):
            homes |= named(body, f"{prefix}{index}b{branch}n")
    return homes


@pytest.mark.parametrize("seed", range(200))
def test_following_the_help_makes_a_random_spec_causal(seed):
    layers = random_spec(random.Random(seed))
    homes = named(layers)
    for finding in check_spec(layers)["findings"]:
        if finding["severity"] == "error":
            home = homes[finding["layer"]]
            position = next(index for index, layer in enumerate(home) if layer.get("name") == finding["layer"])
            advice = yaml.safe_load(re.search("`(.*?)`", finding["help"])[1])
            if "type" in advice:
                home.insert(position + 1, advice | {"mode": "zeros"})
                continue
            layer = home[position]
            layer |= advice
            if "pad with zeros" in finding["help"]:
                layer["mode" if layer["type"] == "pad" else "padding_mode"] = "zeros"
    assert not measured(layers).leaks


def chain(*rates, kernel=3):
    return [
        {"name": f"c{index}", "type": "conv", "kernel": kernel, "dilation": rate, "padding": "causal"}
        for index, rate in enumerate(rates)
    ]


def following(layers, rule, **options):
    """Returns the measurement of the changed spec, and the width that the help promised."""
    help = next(finding["help"] for finding in check_spec(layers, **options)["findings"] if finding["rule"] == rule)
    help = help.split("; or")[0]
    for rate, index in re.findall(r"(\d+) for c(\d+)", help):
        layers[int(index)]["dilation"] = int(rate)
    if added := re.search(r"add .* dilations? (.*) after", help):
        layers += chain(*map(int, re.findall(r"\d+", added[1])))
    return measured(layers), int(re.search(r"(\d+) samples?$", help)[1])


@pytest.mark.parametrize("seed", range(40))
def test_the_offered_rates_close_the_holes(seed):
    rng = random.Random(seed)
    layers = chain(*(rng.choice([2, 4, 6, 12]) for _ in range(rng.randint(1, 4))), kernel=rng.randint(2, 4))
    found, promised = following(layers, "holes")
    assert (found.holes, found.rf) == (0, promised)


@pytest.mark.parametrize("target", [16, 21, 22, 60, 200])
def test_the_offered_change_reaches_the_target_without_holes(target):
    found, promised = following(chain(1, 2, 4), "short-field", target=target)
    assert (found.holes, found.rf) == (0, promised)
    assert target <= promised <= target + 1


def test_the_offered_change_keeps_the_bound():
    found, promised = following(chain(1, 2, 4), "long-field", max_rf=12)
    assert found.rf == promised == 11


def test_the_detector_reaches_500_with_a_last_rate_of_32():
    (finding,) = rfcli.check(CONFIGS / "detector.yaml", target=500).findings
    assert finding.help.startswith("a dilation of 32 for block5 gives 507 samples")


def test_gridding_keeps_its_width_with_rates_1_2_3():
    (finding,) = rfcli.check(CONFIGS / "gridding.yaml", causal=False).findings
    assert finding.help == "a dilation of 1 for first and 3 for third leaves no holes, in a field of 13 pixels"


def test_a_missing_crop_is_named():
    (finding,) = rfcli.check([{"kernel": 2}, {"kernel": 3, "dilation": 2, "padding": 4}]).findings
    assert finding.help.startswith("crop 4 steps off the end")
