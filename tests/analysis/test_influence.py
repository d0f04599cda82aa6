import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, run, spec_network
from random_specs import forward, random_spec

from rfcli.analysis import analyse
from rfcli.analysis.influence import path_counts


def counted(spec, output=None):
    analysis = analyse(spec_network(spec))
    return path_counts(analysis, analysis.reported[0].layer, output)


def assert_equals_gradient(influence, gradient):
    box = tuple(slice(first, first + size) for first, size in zip(influence.first, influence.weights.shape))
    assert influence.weights * np.exp(influence.log_peak) == pytest.approx(gradient[box].numpy())
    assert influence.read.sum() == gradient.count_nonzero()


@pytest.mark.parametrize("seed", range(80))
def test_path_counts_equal_the_gradient_with_all_weights_1(seed):
    # A mean and an interpolation weigh their taps; a count does not.
    layers = [
        layer | {"type": "conv"}
        if layer.get("type") == "pool"
        else layer | {"mode": "nearest"}
        if "scale" in layer
        else layer
        for layer in random_spec(random.Random(seed))
    ]
    layers = [{key: value for key, value in layer.items() if key != "ceil_mode"} for layer in layers]
    x = torch.ones(1, 1, 600, dtype=torch.float64, requires_grad=True)
    y = forward(layers, x)[0, 0]
    n = len(y) // 2 + seed % 5
    (gradient,) = torch.autograd.grad(y[n], x)
    if influence := counted(layers, (n,)):
        assert_equals_gradient(influence, gradient[0, 0])
    else:
        assert not gradient.any()


def test_path_counts_on_an_image_are_no_product_of_the_axes():
    def conv(x, kernel, dilation=1, stride=1):
        padding = [dilation * (side // 2) for side in kernel]
        return F.conv2d(x, torch.ones(1, 1, *kernel, dtype=x.dtype), None, stride, padding, dilation)

    x = torch.ones(1, 1, 64, 64, dtype=torch.float64, requires_grad=True)
    middle = conv(x, (3, 3), stride=2)
    (gradient,) = torch.autograd.grad((middle + conv(middle, (1, 5)) + conv(middle, (3, 3), 4))[0, 0, 15, 16], x)
    branches = [[], [{"kernel": [1, 5], "padding": "same"}], [{"kernel": 3, "dilation": 4, "padding": "same"}]]
    spec = [{"kernel": [3, 3], "stride": 2, "padding": 1}, {"branches": branches, "merge": "add"}]
    assert_equals_gradient(counted(spec, (15, 16)), gradient[0, 0])


@pytest.mark.parametrize(("depth", "width"), [(20, 9), (80, 17), (1000, 61)])
def test_a_stack_of_kernels_of_3_is_a_bell(depth, width):
    influence = counted([{"repeat": depth, "layers": [[3]]}])
    assert (len(influence.half_peak(0)), influence.read.sum()) == (width, 2 * depth + 1)
    assert influence.deviation(0) == pytest.approx((2 * depth / 3) ** 0.5)


def test_vgg16_and_an_object():
    seen = run("analyze", CONFIGS / "vgg16.yaml", "--object", 80, "--format", "json").json["summary"]["object"]
    assert (seen["verdict"], seen["structure"]) == ("fully seen", {"half_peak": 68, "verdict": "partly seen"})


def test_aspp_reads_33_pixels():
    shown = run("show", CONFIGS / "aspp.yaml", "--format", "json").json
    assert (shown["read"], shown["window"]) == (33, [49, 49])
