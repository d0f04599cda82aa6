import random
from functools import partial
from math import floor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, check_spec, errors, run
from oracle import length_function, measure, reads_of_linear
from random_specs import forward, period_of, random_spec
from traced import Apply

import rfcli

LENGTH = 600
CENTERED = CONFIGS / "detector_centered.yaml"
WAV2VEC = [[10, 5], *[[3, 2]] * 4, [2, 2], [2, 2]]


@pytest.mark.parametrize("seed", range(200))
def test_the_latency_of_a_random_spec_is_the_longest_wait(seed, project):
    layers = random_spec(random.Random(seed))
    function = partial(forward, layers)
    reads = reads_of_linear(function, LENGTH)
    jump = measure(reads, length_function(function, (1, 1, LENGTH)), period_of(layers)).jump
    first_half = enumerate(reads[: len(reads) // 2])
    longest = max([1, *(np.flatnonzero(row)[-1] - floor(n * jump) + 1 for n, row in first_half if row.any())])
    summary = rfcli.analyze(layers).to_dict()["summary"]
    assert summary["latency"] == (None if longest > LENGTH // 3 else longest)
    if summary["latency"]:
        assert sum(share["samples"] for share in summary["latency_shares"]) == longest
        assert all(share["samples"] > 0 for share in summary["latency_shares"])
        live = run("tile", project("net.json", str(layers).replace("'", '"').lower()), "--format", "json").json["live"]
        assert live is None or live["latency"] >= longest


def there_and_back(x):
    window = torch.hann_window(512)
    return torch.istft(torch.stft(x, 512, 128, window=window, return_complex=True), 512, 128, window=window)


@pytest.mark.parametrize(
    ("model", "shape", "latency"),
    [
        (CONFIGS / "detector.yaml", None, 1),
        (CENTERED, None, 190),
        ([{"kernel": 9}], None, 9),
        (WAV2VEC, None, 400),
        ([{"kernel": 3, "padding": "causal"}, "groupnorm"], None, None),
        (Apply(lambda x: x[..., :-8] + F.conv1d(x, torch.ones(1, 1, 9))), (1, 1, 64), 9),
        (Apply(there_and_back), (1, 4096), 512),
    ],
)
def test_known_latencies(model, shape, latency):
    assert rfcli.analyze(model, shape).latency == latency


def test_padding_on_the_left_pays_for_the_window_after_it():
    layers = [{"type": "pad", "amount": [4, 0]}, {"name": "paid", "kernel": 5}, {"name": "bare", "kernel": 3}]
    shares = rfcli.analyze(layers).to_dict()["summary"]["latency_shares"]
    assert shares == [{"layer": "input", "samples": 1}, {"layer": "bare", "samples": 2}]


def test_a_causal_network_can_be_too_slow():
    assert check_spec(WAV2VEC, max_lookahead=0, max_latency=400)["passed"]
    assert [rule for rule, _ in errors(check_spec(WAV2VEC, max_latency=399))] == ["long-latency"]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--max-latency 190ms", 0),
        ("--max-latency 189", 1),
        ("--max-latency 189 --no-causal", 1),
        ("--max-latency 189 --max-lookahead 189", 1),
        ("--max-latency 190 --max-lookahead 188", 1),
        ("--max-latency 190 --causal", 1),
        ("--max-latency 0", 2),
    ],
)
def test_a_latency_budget_allows_lookahead_unless_that_is_limited_too(options, status):
    assert run("check", CENTERED, *options.split()).status == status


def test_the_budget_holds_from_a_spec_and_from_the_config(project):
    project("net.yaml", "check: {max-latency: 8}\nlayers: [{kernel: 9}]")
    assert run("check", "net.yaml").status == 1
    project("pyproject.toml", '[[tool.rfcli.targets]]\nmodel = "net.yaml"\nmax-latency = 9')
    assert run("check").status == 0


def test_an_ignored_leak_does_not_lift_the_budget():
    layers = [{"kernel": 3, "padding": "causal"}, {"name": "norm", "type": "groupnorm"}]
    assert errors(check_spec(layers, max_latency=1000, ignore={"global-mixing": "norm"})) == [("long-latency", "norm")]


def test_the_budget_holds_at_other_lengths_without_the_causal_gate():
    model = Apply(lambda x: x if x.shape[-1] % 2 == 0 else F.pad(x, (-3, 3)))
    report = rfcli.check(model, (1, 1, 64), causal=False, max_latency=2)
    assert not report.passed and report.latency == 4


def test_a_frame_rate_counts_frames_and_still_knows_samples():
    options = {"rate": "16kHz/256", "max_lookahead": 0}
    assert "latency 3 frames (48 ms)" in " ".join(str(rfcli.check([{"kernel": 3}], **options)).split())
    budgets = ("48ms", "47ms", "3 frames", "768 samples", "767 samples")
    passed = [rfcli.check([{"kernel": 3}], **options, max_latency=own).passed for own in budgets]
    assert passed == [True, False, True, True, False]


def test_in_chunks_the_finding_names_the_layer_that_leaves_the_chunk():
    layers = [[64, 64], {"type": "upsample", "scale": 64}, {"name": "smooth", "kernel": 7, "padding": "same"}]
    report = rfcli.check(layers, chunk=64)
    # Output 63 reads the next frame, whose last sample is 127.
    assert [(own.layer, "reads 64 samples ahead" in own.message) for own in report.findings] == [("smooth", True)]
    assert report.lookahead == 64
