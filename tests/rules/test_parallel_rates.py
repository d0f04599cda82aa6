"""The advice on holes keeps the rates of parallel branches. It is applied, and measured on real operators."""

import re
from functools import partial

import pytest
from helpers import CONFIGS, check_spec, run
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of

LENGTH = 600


def conv(kernel, dilation=1, **keys):
    return {"type": "conv", "kernel": kernel, "dilation": dilation, "padding": "causal", **keys}


def pyramid(*rates, before=()):
    return {"branches": [[*before, conv(3, rate)] for rate in rates], "merge": "add"}


def measured(layers):
    function = partial(forward, layers)
    return measure(reads_of_linear(function, LENGTH), length_function(function, (1, 1, LENGTH)), period_of(layers))


def advice(layers):
    return next(finding["help"] for finding in check_spec(layers)["findings"] if finding["rule"] == "holes")


@pytest.mark.parametrize(
    "layers",
    [
        [pyramid(6, 12, 18, 24)],
        [pyramid(1, 6)],
        [pyramid(6, 12, before=[conv(1)]), conv(3)],
        [conv(3, name="stem"), pyramid(12, 24, 36)],
        [conv(4, stride=4, name="stem"), pyramid(6, 12, 18)],
        [pyramid(8, 16), pyramid(8, 16)],
    ],
)
def test_a_layer_before_the_block_closes_its_holes(layers):
    help, before = advice(layers), measured(layers)
    kernel, after, promised = re.search(
        r"kernel (\d+)( after stem)? leaves no holes, in a field of (\d+)", help
    ).groups()
    at = int(bool(after))
    found = measured([*layers[:at], conv(int(kernel)), *layers[at:]])
    assert "dilation" not in help
    assert before.holes > 0 == found.holes
    assert found.rf == int(promised) >= before.rf


def test_branches_of_one_rate_are_no_pyramid():
    assert "a dilation of 3 for" in advice([conv(3), pyramid(4, 4)])


def test_gridding_before_the_block_is_mended_there():
    help = advice([conv(3, 2, name="a"), conv(3, 2, name="b"), pyramid(2, 4)])
    found = measured([conv(3), conv(3, 2), pyramid(2, 4)])
    assert help == f"a dilation of 1 for a leaves no holes, in a field of {found.rf} samples"
    assert found.holes == 0


def test_an_image_gets_a_kernel_with_a_centre():
    (finding,) = run("check", CONFIGS / "aspp.yaml", "--no-holes", "--format", "json").json["findings"]
    assert "kernel 7 leaves no holes, in a field of 55 pixels" in finding["help"]


def test_fix_leaves_the_rates(project, tmp_path):
    text = (
        "- branches:\n  - [{kernel: 3, dilation: 6, padding: same}]\n  - [{kernel: 3, dilation: 12, padding: same}]\n"
    )
    project("net.yaml", text)
    assert run("check", "net.yaml", "--no-holes", "--fix").status == 1
    assert (tmp_path / "net.yaml").read_text() == text.replace("same", "causal")
