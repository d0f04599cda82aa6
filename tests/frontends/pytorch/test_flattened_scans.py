"""Holds the reach of scans along flattened axes against brute force."""

import numpy as np
import pytest
import torch
from helpers import run
from oracle import reads_by_nudging
from tables.flattened_scans import PATCH, SCANS, WIDTH, FourWays, Scanner

import rfcli
from rfcli.model.state_space import Mamba

IMAGE, VIDEO = (1, 1, 12, 16), (1, 1, 4, 4, 6)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def summary(model, shape=IMAGE):
    return rfcli.analyze(model, shape).to_dict()["summary"]


def measured_reach(model, shape=IMAGE):
    """On each axis: `past` if each output reads all up to its own patch, and `global` if some output reads it all."""
    reaches = []
    for dim in range(2, len(shape)):
        reads = reads_by_nudging(model.double(), shape, dim, dim)
        prefixes = np.tri(len(reads), dtype=bool).repeat(shape[dim] // len(reads), 1)
        reaches.append("past" if (reads == prefixes).all() else "global" if reads.all(1).any() else "local")
    return reaches


@pytest.mark.parametrize("mixer", SCANS)
@pytest.mark.parametrize(("ways", "token"), [((1, -1), True), ((1, -1), False), ((1,), False), ((-1,), True)])
def test_the_reach_is_what_brute_force_says(mixer, ways, token):
    model = Scanner(mixer, ways, token)
    assert summary(model)["reach"] == measured_reach(model)


@pytest.mark.parametrize("mixer", SCANS)
def test_a_feature_map_keeps_its_rows_and_columns(mixer):
    assert summary(Scanner(mixer, (1,)))["jump"] == [PATCH] * 2


@pytest.mark.parametrize("mixer", SCANS)
@pytest.mark.parametrize("ways", [(1,), (1, -1)])
def test_a_scan_needs_no_shortcut(mixer, ways):
    model = Scanner(mixer, ways, shortcut=False, depth=1)
    assert summary(model)["reach"] == measured_reach(model)


@pytest.mark.parametrize("mixer", SCANS)
@pytest.mark.parametrize("head", ["token", "mean"])
def test_a_classifier_is_global_with_a_window_of_one_patch(mixer, head):
    found = summary(Scanner(mixer, token=True, head=head))
    assert (found["reach"], found["rf"], found["jump"]) == (["global"] * 2, [PATCH] * 2, [PATCH] * 2)


@pytest.mark.parametrize("shape", [IMAGE, (1, 1, 8, 8), (2, 1, 10, 10)])
def test_four_scans_in_one_loop(shape):
    found = summary(model := FourWays(), shape)
    assert found["reach"] == measured_reach(model, shape) == ["global"] * 2
    assert (found["rf"], found["jump"]) == ([3 * PATCH] * 2, [PATCH] * 2)


@pytest.mark.parametrize("mixer", SCANS)
def test_one_token_ahead_is_never_past(mixer):
    model = Scanner(mixer, (1,), ahead=1)
    assert summary(model)["reach"] == measured_reach(model) == ["global"] * 2


def test_a_window_alone_is_no_scan():
    model = Scanner("window", (1,))
    assert summary(model)["reach"][0] in ("local", "unknown") and measured_reach(model)[0] == "local"


def measured_windows(model, shape, dim):
    """The widest window on an axis, and the furthest that an output reads past its own patch."""
    reads = reads_by_nudging(model.double(), shape, dim, dim)
    taps, jump = list(map(np.flatnonzero, reads)), shape[dim] // len(reads)
    return max(np.ptp(read) + 1 for read in taps), max(read[-1] + 1 - (n + 1) * jump for n, read in enumerate(taps))


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize(("depth", "shape"), [(1, IMAGE), (2, (1, 1, 12, 64)), (3, (1, 1, 24, 8))])
def test_windows_along_flattened_axes_add_no_row_each(depth, shape, shortcut):
    model = Scanner("window", (1,), depth=depth, shortcut=shortcut)
    found = summary(model, shape)
    for axis, dim in enumerate((2, 3)):
        if found["reach"][axis] == "global":
            assert reads_by_nudging(model.double(), shape, dim, dim).all()
        else:
            assert (found["reach"][axis], found["rf"][axis]) == ("local", measured_windows(model, shape, dim)[0])


@pytest.mark.parametrize("mixer", ["window", "centred"])
def test_a_few_tokens_ahead_in_each_block_are_one_frame_in_all(mixer):
    model, shape = Scanner(mixer, (1, -1) if mixer == "window" else (1,), axes=3), (1, 1, 8, 4, 6)
    found = rfcli.analyze(model, shape, layout="NCTHW").to_dict()["summary"]
    assert found["lookahead"] == measured_windows(model, shape, 2)[1] == 1


@pytest.mark.parametrize(
    "changes", [{"ways": (1, -1)}, {"ways": (1,)}, {"ways": (-1,)}, {"ways": (1,), "ahead": 1}], ids=str
)
@pytest.mark.parametrize("mixer", ["stand-in", "cumsum"])
def test_a_video_is_causal_only_if_brute_force_says_so(mixer, changes):
    model = Scanner(mixer, axes=3, depth=1, **changes)
    is_causal = rfcli.check(model, VIDEO, layout="NCTHW", causal=True, max_length=8).passed
    assert is_causal == (measured_reach(model, VIDEO)[0] == "past")


def test_the_forks_block_adds_a_backward_scan_with_weights_of_its_own():
    both = Mamba(WIDTH, 2, bimamba_type="v2", if_divide_out=True, init_layer_scale=3.0)
    forward, backward, weights = Mamba(WIDTH, 2), Mamba(WIDTH, 2), both.state_dict()
    renamed = {name.replace("_b", ""): weight for name, weight in weights.items() if "_b" in name}
    forward.load_state_dict(weights, strict=False)
    backward.load_state_dict(weights | renamed, strict=False)
    x = torch.randn(2, 7, WIDTH)
    assert renamed.keys() < forward.state_dict().keys() and len(renamed) == 7
    torch.testing.assert_close(both(x), (forward(x) + backward(x.flip(1)).flip(1)) / 2 * 3)


def test_the_forks_imports_have_stand_ins(tmp_path):
    (tmp_path / "vim.py").write_text(
        "from mamba_ssm.modules.mamba_simple import Mamba\n"
        "from mamba_ssm.utils.generation import GenerationMixin\n"
        "from mamba_ssm.utils.hf import load_config_hf, load_state_dict_hf\n"
        "from torch import nn\n"
        "class Net(nn.Module, GenerationMixin):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.embed, self.mixer = nn.Conv2d(1, 4, 2, 2), Mamba(4, 2, bimamba_type='v2')\n"
        "    def forward(self, x):\n"
        "        return self.mixer(self.embed(x).flatten(2).mT).mean(1)\n"
    )
    ran = run("analyze", f"{tmp_path / 'vim.py'}:Net", "--shape", "1,1,12,16", "--format", "json")
    assert ran.json["summary"]["reach"] == ["global"] * 2
