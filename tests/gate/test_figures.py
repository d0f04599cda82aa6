"""Figures that one trace alone would get wrong, each held against brute force."""

import json

import numpy as np
import pytest
import real_models
import torch
import torch.nn.functional as F
from helpers import run
from oracle import reads_ahead, reads_by_nudging
from torch import nn
from traced import Apply, Left, assert_agrees, seeded

import rfcli

pytestmark = pytest.mark.usefixtures("project")


def widest(model, size):
    reads = reads_by_nudging(model.double(), (1, 1, size, size))
    model.float()
    return max(np.ptp(np.flatnonzero(row)) + 1 for row in reads)


RESIZES = {
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 4),
    "resize": lambda x: F.interpolate(x, size=(8, 8), mode="bilinear"),
    "pool by the size": lambda x: F.avg_pool2d(x, x.shape[-1] // 4),
    "resize to the size that it has": lambda x: F.interpolate(x, size=(32, 32), mode="bilinear"),
    "mean over blocks": lambda x: x.reshape(1, 1, 4, x.shape[2] // 4, 4, -1).mean((3, 5)),
    "slice by the size": lambda x: x[..., :: x.shape[2] // 8, :: x.shape[3] // 8],
    "adaptive pool by a factor": lambda x: F.adaptive_avg_pool2d(x, x.shape[-1] // 4),
    "resize by a factor": lambda x: F.interpolate(x, size=[side // 2 for side in x.shape[2:]]),
    "wide pool": lambda x: F.avg_pool2d(x, 4),
}


@pytest.mark.parametrize("name", RESIZES)
def test_a_window_that_grows_with_the_image_keeps_no_bound(name):
    def forward(x, conv):
        return x + F.interpolate(conv(RESIZES[name](x)), size=x.shape[2:])

    model = seeded(lambda: Apply(forward, nn.Conv2d(1, 1, 3, padding=1)))
    grows = widest(model, 64) > widest(model, 32)
    report = rfcli.check(model, (1, 1, 32, 32), max_rf=1000)
    assert grows == ("factor" not in name and name != "wide pool")
    assert (report.rf[1], report.passed, bool(report.to_dict()["notes"])) == (widest(model, 32), not grows, grows)


def test_no_tiling_is_given_for_a_fixed_size(project):
    project("m.py", "from torch import nn\nnet = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Conv2d(1, 1, 3, padding=1))")
    report = run("tile", "m.py:net", "--shape", "1,1,32,32", "--format", "json").json
    assert "grows with the input" in json.dumps(report)


def two_levels(x, down, head):
    return head(fine := down(x)), head(down(fine))


@pytest.mark.parametrize("wrapped", [False, True])
def test_every_call_of_a_named_module_is_judged(wrapped):
    head = nn.Conv2d(1, 1, 3, padding=1)
    model = seeded(
        lambda: Apply(two_levels, nn.Conv2d(1, 1, 3, 2, 1), nn.Sequential(head, nn.Tanh()) if wrapped else head)
    )
    truth = [widest(Apply(lambda x, inner, n=n: inner(x)[n], model), 32) for n in (0, 1)]
    report = rfcli.check(model, (1, 1, 64, 64), layer="parts.1", max_rf=truth[1]).to_dict()
    assert [output["rf"][0] for output in report["outputs"]] == truth and report["cross_check"]["obstacle"] is None
    assert report["passed"] and not rfcli.check(model, (1, 1, 64, 64), layer="parts.1", max_rf=truth[0]).passed
    assert rfcli.check(model, (1, 1, 64, 64), layer="parts.1.call_1", max_rf=truth[0]).passed


def test_a_leak_that_reaches_only_a_later_call_of_the_named_module():
    model = Apply(lambda x, shared: shared(x) + shared(F.pad(x, (-1, 1))), Left())
    assert not rfcli.check(model, (1, 4, 32), layer="parts.0").passed


@pytest.mark.parametrize(
    "join",
    [
        lambda *phases: torch.cat(phases, 1).mT.flatten(1)[:, None],
        lambda *phases: torch.cat(phases, 1).tanh().mT.flatten(1)[:, None].tanh(),
        lambda *phases: F.conv1d(
            F.pad(torch.cat(phases, 1).mT.flatten(1)[:, None], (1, 0)), phases[0].new_ones(1, 1, 2)
        ),
    ],
)
@pytest.mark.parametrize("delay", [1, 5])
def test_branches_that_are_joined_and_interleaved_keep_their_windows(join, delay):
    def forward(x, even, odd):
        return join(even(F.pad(x, (delay, -delay))), odd(x))

    assert_agrees(seeded(lambda: Apply(forward, Left(channels=(4, 1)), Left(channels=(4, 1)))))


@pytest.mark.parametrize("down", [0, 1])
def test_patches_of_bands_that_were_joined(down):
    def forward(x, bands):
        x = torch.stack([x[:, 0].abs(), x[:, 1]], 1)
        x = torch.cat([x[..., :4], bands(x[..., 4:])], -1)
        return F.unfold(x, (1 + 2 * down, 3), padding=(down, 1)).reshape(len(x), -1, *x.shape[2:])

    model, shape = seeded(lambda: Apply(forward, nn.Linear(12, 5))), (1, 2, 24, 16)
    report = rfcli.check(model, shape, layout="NCTF")
    assert report.passed != reads_ahead(model.double(), shape, lambda n: n, dim=2, out_dim=2) == bool(down)
    assert report.lookahead == down


@pytest.mark.parametrize("length", [48, 64, 256])
def test_a_reflection_reads_as_far_on_a_short_input(length):
    model = seeded(lambda: nn.Sequential(Left(4, stride=4), Left(7, mode="reflect")))
    reads = reads_by_nudging(model.double(), (1, 4, 256))
    latency = max(np.flatnonzero(row)[-1] - 4 * n + 1 for n, row in enumerate(reads))
    assert rfcli.check(model.float(), (1, 4, length), max_latency=latency).passed
    assert rfcli.analyze(model, (1, 4, length)).latency == latency


def test_no_lookahead_is_longer_than_the_input():
    report = rfcli.check(seeded(lambda: real_models.prophetnet(1)), (1, 48))
    assert not report.passed and "grow with the input's length" in report.findings[0].message
    assert all(row["lookahead"] is None or row["lookahead"] < 48 for row in report.to_dict()["layers"])


UNKNOWN = """
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d


class Blocks(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.conv = block, nn.Conv1d(1, 1, 7, padding=3)

    def forward(self, x):
        x = torch.from_numpy(x.detach().numpy() * 2)
        means = F.avg_pool1d(self.conv(x), self.block, ceil_mode=True).repeat_interleave(self.block, 2)
        return self.conv(means[..., : x.shape[2]])


class Deformed(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2d(1, 18, 1), DeformConv2d(1, 1, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offsets(x).tanh())
"""


@pytest.mark.parametrize("block", [8, 40, 100])
def test_the_range_of_verify_holds_the_truth_when_it_probes_only_some_positions(block, project):
    project("m.py", UNKNOWN)
    (check,) = run("verify", "m.py:Blocks", "--arg", f"block={block}", "--shape", "1,1,1600", "--format", "json").json[
        "checks"
    ]
    truth = 2 * block + 6  # An output at a border reads two blocks, and each of them 3 more samples on the far side.
    assert check["probed"] < 1600 and check["rf"]["most"] is None
    assert check["rf"]["least"] == truth if block < 100 else block < check["rf"]["least"] <= truth


def test_verify_measures_a_deformable_convolution(project):
    project("m.py", UNKNOWN)
    ran = run("verify", "m.py:Deformed", "--shape", "1,1,16,16", "--format", "json")
    assert ran.status == 0 and 3 <= ran.json["checks"][0]["rf"]["least"] <= 5


@pytest.mark.slow
def test_compare_gives_the_cost_at_the_given_size():
    sides = run("compare", "resnet50", "swin_t", "--format", "json").json["targets"]
    assert [side["input"] for side in sides] == [[3, 224, 224]] * 2
    assert [round(side["macs"] / 1e9, 2) for side in sides] == [4.09, 4.49]  # As torchvision lists them.


@pytest.mark.parametrize(
    ("keys", "words", "stock"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "code of its own, mine.Mine", "auto_map=None"),
        ({"architectures": ["Mine"]}, "no class Mine", "architectures=GPT2Model"),
    ],
)
@pytest.mark.slow
def test_no_stock_model_is_judged_in_place_of_the_users(keys, words, stock, project):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16, "n_positions": 128}
    project("lm/config.json", json.dumps(config | keys))
    ran = run("check", "hf:lm")
    assert ran.status == 2 and words in " ".join(ran.err.split()) and "file.py:build" in ran.err
    assert run("analyze", "hf:lm", "--arg", stock).status == 0


def with_block_means(x, delay=0):
    return x + F.pad(x.unflatten(2, (-1, 4)).mean(3).repeat_interleave(4, 2), (delay, -delay))


@pytest.mark.slow
def test_the_advice_for_a_blocks_mean_gives_the_fix_first_and_says_what_a_budget_accepts():
    (finding,) = rfcli.check(Apply(with_block_means), (1, 4, 48)).findings
    fix, _, budgets = finding.help.partition(". ")
    assert "F.pad(x, (3, -3))" in fix and "--chunk" in budgets and "leak of the labels" in budgets
    assert not reads_ahead(lambda x: with_block_means(x, 3), (1, 4, 48), lambda n: n)
    assert rfcli.check(Apply(lambda x: with_block_means(x, 3)), (1, 4, 48)).passed


def test_a_prefix_mask_is_no_edge_leak():
    def forward(x):
        steps = torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (steps <= steps[:, None]) | (steps < 6))

    report = rfcli.check(Apply(forward), (1, 48, 4), layout="NTC", ignore={"edge-leak": "*"})
    (finding,) = (finding for finding in report.findings if finding.severity == "error")
    assert finding.rule == "future-padding" and "output 0 reads sample 5" in finding.message


@pytest.mark.parametrize("length", [49, 64])
def test_a_resampler_whose_last_phase_reads_ahead(length):
    def forward(x, first, last):
        return torch.stack([first(x), first(x), last(F.pad(x, (-1, 1)))], -1).flatten(2)[..., ::2]

    model, x = seeded(lambda: Apply(forward, Left(), Left())), torch.randn(1, 4, 64)
    early = model(x[..., :17])
    assert not torch.allclose(early, model(x)[..., : early.shape[2]], atol=1e-4)
    assert not rfcli.check(model, (1, 4, length)).passed


def test_a_call_of_the_named_module_that_is_not_traced_is_not_skipped():
    def forward(x, conv):
        return conv(x) + conv(torch.from_numpy(np.roll(x.detach().numpy(), -3, -1)))

    with pytest.raises(rfcli.RfcliError, match="call 2 gives no layer"):
        rfcli.check(Apply(forward, Left()), (1, 4, 32), layer="parts.0")
