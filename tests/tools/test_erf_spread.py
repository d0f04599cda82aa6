"""`erf` gives the spread of its estimate, and `--object` takes the best estimate."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CONFIGS, run
from torch import nn

NETS = """
    import torch
    from torch import nn

    with open("imports.log", "a") as log:
        print("imported", file=log)
    with torch.random.fork_rng():
        built = nn.Conv1d(1, 1, 9)

    def single():
        return nn.Conv1d(1, 1, 9)

    def seeded():
        torch.manual_seed(5)
        return single()

    def lazy():
        return nn.LazyConv1d(1, 9)

    def with_buffers():
        conv = single()
        conv.register_buffer("adjacency", torch.eye(3).to_sparse())
        conv.register_buffer("gain", torch.rand(1).expand(3))
        return conv

    def deep():
        return nn.Sequential(*(nn.Conv1d(2, 2, 3, dilation=rate) for rate in (1, 2, 4, 8, 1, 2, 4, 8)))
"""


@pytest.fixture(autouse=True)
def nets(project):
    project("nets.py", NETS)


def erf(name, *options):
    (log := Path("imports.log")).write_text("")
    ran = run("erf", f"nets.py:{name}", *options, "--format", "json")
    assert ran.status == 0, ran.err
    assert log.read_text() == "imported\n"  # A script may train and save a model as it is imported.
    return ran.json


@pytest.mark.parametrize(("name", "seeds"), [("single", range(8)), ("built", [0]), ("seeded", [5])])
def test_the_map_is_the_mean_over_the_draws(name, seeds):
    found = erf(name, "--samples", 8, "-o", "map.npy")
    kernels = []
    for seed in seeds:
        torch.manual_seed(seed)
        kernels.append(nn.Conv1d(1, 1, 9).weight.detach().abs().flatten().numpy())
    raw = np.load("map.npy")
    assert raw[raw > 0] == pytest.approx(np.mean(kernels, 0), rel=1e-5)
    assert found["weight_draws"] == len(seeds)


def test_weights_that_cannot_be_drawn_again_are_kept():
    assert erf("lazy", "--shape", "1,1,32")["weight_draws"] == 1


def test_sparse_and_expanded_buffers_do_not_stop_the_draws():
    assert erf("with_buffers", "--samples", 4)["weight_draws"] == 4


def test_one_input_has_no_spread_and_a_constant_gradient_has_0():
    assert erf("single", "--samples", 1)["standard_error"] is None
    assert erf("seeded")["standard_error"] == [0]
    assert "Standard error 0, for the measured width; over the inputs alone" in run("erf", "nets.py:seeded").words


def test_the_standard_error_is_near_the_spread_of_reruns():
    def gradient():
        net = nn.Sequential(*(nn.Conv1d(2, 2, 3, dilation=rate) for rate in (1, 2, 4, 8, 1, 2, 4, 8)))
        x = torch.zeros(2, 61, requires_grad=True)
        return torch.autograd.grad(net(x).sum(), x)[0].abs().sum(0).numpy()

    def width():
        profile = sum(gradient() for _ in range(16))
        return np.ptp(np.flatnonzero(profile > profile.max() / 2)) + 1

    torch.manual_seed(100)
    spread = np.std([width() for _ in range(20)], ddof=1)
    (error,) = erf("deep")["standard_error"]
    assert spread / 2 < error < 2 * spread


def test_erf_judges_an_object_by_its_measurement():
    weights = torch.tensor([[[0.1, 0.1, 0.1, 1, 1, 1, 0.1, 0.1, 0.1]]])
    torch.save({"weight": weights, "bias": torch.zeros(1)}, "w.pt")
    found = erf("single", "--weights", "w.pt", "--object", 4)["object"]
    assert found["best"] == {"estimate": "measured", "width": 3, "verdict": "partly seen"}
    assert found["verdict"] == found["structure"]["verdict"] == "fully seen"
    assert "partly seen" in run("erf", "nets.py:single", "--weights", "w.pt", "--object", 4).words


@pytest.mark.parametrize("command", ["analyze", "show"])
def test_without_a_measurement_path_counts_lead(command):
    assert "80 pixels: partly seen" in run(command, CONFIGS / "vgg16.yaml", "--object", 80).words


def test_the_rule_serves_a_window_too_large_to_count():
    ran = run("analyze", "-", "--object", 4000, "--format", "json", stdin=b"[{kernel: [10000, 10000]}]")
    assert ran.json["summary"]["object"]["best"] == {"estimate": "rule", "width": 4710, "verdict": "fully seen"}
