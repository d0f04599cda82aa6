import random
from functools import partial
from math import ceil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, run, spec_network
from oracle import reads_of_linear
from random_specs import forward, random_spec
from torch import nn
from traced import Apply, Left, seeded, traced

from rfcli.analysis import analyse
from rfcli.analysis.connections import Locator
from rfcli.tools.tile import tiles_record


def u_net(x, first, down, middle, up, last):
    skip = first(x).tanh()
    below = up(middle(down(F.max_pool2d(skip, 2)).tanh()))
    trim = [(b - s) // 2 for s, b in zip(skip.shape[:1:-1], below.shape[:1:-1]) for _ in "lr"]
    return last(torch.cat([F.pad(skip, trim), below], 1))


def u_net_with(padding):
    conv = partial(nn.Conv2d, kernel_size=3, padding=padding)
    return Apply(u_net, conv(1, 2), conv(2, 2), conv(2, 2), nn.ConvTranspose2d(2, 2, 2, 2), conv(4, 1))


def vocoder():
    def stage(stride):
        return [
            nn.ConvTranspose1d(4, 4, 2 * stride, stride, stride // 2),
            nn.Tanh(),
            nn.Conv1d(4, 4, 3, padding=3, dilation=3),
        ]

    return nn.Sequential(nn.Conv1d(4, 4, 7, padding=3), *stage(4), *stage(2))


MODELS = {
    "u-net": (partial(u_net_with, 1), (1, 1, 96, 96)),
    "unpadded u-net": (partial(u_net_with, 0), (1, 1, 96, 96)),
    "causal encoder": (
        lambda: nn.Sequential(Left(4, stride=2), nn.Tanh(), Left(3, 2), Left(6, stride=3), Left()),
        (1, 4, 360),
    ),
    "vocoder": (vocoder, (1, 4, 90)),
}


def stitched(function, x, figures, jump, before, after, step):
    """Along the last dimension. Tiles at the two ends stop where the input does."""
    pieces, outputs = [], function(x).shape[-1]
    for start in range(0, ceil(outputs * jump), step):
        origin = max(0, min(start - before, x.shape[-1] - before - step - after) // figures["align"] * figures["align"])
        skipped = int((start - origin) / jump)
        pieces.append(function(x[..., origin : start + step + after])[..., skipped : skipped + int(step / jump)])
    return torch.cat(pieces, -1)


def same(first, second):
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_pieces_give_the_whole_result_and_no_smaller_margin_does(name):
    build, shape = MODELS[name]
    model, x = seeded(build).double().requires_grad_(False), seeded(lambda: torch.randn(shape, dtype=torch.float64))
    analysis = analyse(traced(model, shape))
    figures = tiles_record(analysis, [48] * (len(shape) - 2))["axes"][-1]
    before, after, align, step = (figures[key] for key in ("before", "after", "align", "step"))
    jump, whole = analysis.fields[analysis.reported[0].layer][-1].jump, model(x)
    in_pieces = partial(stitched, model, x, figures, jump, step=step)
    assert same(in_pieces(before, after), whole)
    assert before == 0 or not same(in_pieces(before - align, after), whole)
    assert after == 0 or not same(in_pieces(before, after - align), whole)
    assert (
        model(x[..., : figures["tile"]]).shape[-1] == figures["crop_before"] + figures["keep"] + figures["crop_after"]
    )
    assert figures["crop_before"] == before / jump


@pytest.mark.parametrize("seed", range(150))
def test_a_random_spec_in_pieces(seed):
    layers = random_spec(random.Random(seed))
    analysis = analyse(spec_network(layers))
    (figures,) = tiles_record(analysis, None)["axes"]
    if figures["obstacle"]:
        assert "circular" in str(layers)
        return
    x, function = seeded(lambda: torch.randn(1, 1, 480, dtype=torch.float64)), partial(forward, layers)
    jump, step = analysis.fields[-1][0].jump, -(-60 // figures["align"]) * figures["align"]
    pieces, whole = stitched(function, x, figures, jump, figures["before"], figures["after"], step), function(x)
    assert same(pieces, whole)


def test_a_live_model_needs_its_history_and_its_lookahead():
    def live(name):
        return run("tile", CONFIGS / f"{name}.yaml", "--format", "json").json["live"]

    # Output n reads samples 2n - 378 to 2n when causal, and 2n - 189 to 2n + 189 when centered.
    assert live("detector").items() >= {"history": 378, "hop": 2, "lookahead": 0, "latency": 2}.items()
    assert live("detector_centered")["ms"] == {"history": 190, "hop": 2, "lookahead": 188, "latency": 190}


def test_the_wasted_share():
    assert run("tile", CONFIGS / "gridding.yaml", "--tile", 24, "--format", "json").json["waste"] == 0.75


@pytest.mark.parametrize("kind", ["gru", "groupnorm"])
def test_tiles_differ_past_a_local_reach(kind):
    assert (
        f"tiles differ however far they overlap, since {kind}1"
        in run("tile", "-", stdin=f"[[3], {kind}]".encode()).words
    )


@pytest.mark.parametrize("seed", range(150))
def test_locate_agrees_with_brute_force_borders_included(seed):
    layers, length = random_spec(random.Random(seed)), 200 + seed % 12
    reads = reads_of_linear(partial(forward, layers), length)
    analysis = analyse(spec_network(layers))
    locator = Locator(analysis, analysis.reported[0].layer, 0, length)
    assert np.array_equal(locator.moved_by(range(length)), reads)
    for n in (0, 1, len(reads) // 2, len(reads) - 1):
        assert np.array_equal(locator.read_by(n)[0], reads[n])


def test_locate_on_the_command_line():
    boxes = run("locate", CONFIGS / "resnet50.yaml", "--layer", "pool", "--output", "0,5", "--format", "json").json[
        "axes"
    ]
    assert [(box["first"], box["last"], box["window"]) for box in boxes] == [(0, 5, [-5, 5]), (15, 25, [15, 25])]
    assert (
        "500 to 689 (1000 to 1378 ms): 190 outputs" in run("locate", CONFIGS / "detector.yaml", "--input", "1s").words
    )
    assert "0 to 999" in run("locate", CONFIGS / "detector.yaml", "--output", 1000).err


def test_the_smallest_window_and_the_layers_past_the_input():
    assert run("analyze", "resnet50", "--format", "json").json["summary"]["min_rf"] == [11, 11]
    small = run("analyze", "vgg16", "--shape", "1,3,32,32", "--format", "json").json
    assert small["beyond_input"] == [f"features.{index}" for index in (17, 19, 21, 24, 26, 28)]
    assert run("analyze", "vgg16", "--format", "json").json["beyond_input"] == []
