import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import run
from mistakes import MISTAKES, ThroughAnFFT
from operations import OPERATIONS
from torch import nn
from traced import Apply, C, Left, module, seeded

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES
from rfcli.model.options import TraceOptions
from rfcli.project.jobs import Job
from rfcli.tools.verify.text import verification_record
from rfcli.tools.verify.verification import verify


def verified(model, shape=(1, C, 48)):
    job = Job(copy.deepcopy(module(model)), TraceOptions.of(shape))
    return verification_record(verify(job, iter))


def bounds(check, measure):
    return check[measure]["least"], check[measure]["most"]


@pytest.mark.parametrize(
    ("reach", "name"), [key for key in OPERATIONS if "loop" not in key[1] and "cell" not in key[1]]
)
def test_every_operation_verifies(reach, name):
    result = verified(OPERATIONS[reach, name])
    assert result["agrees"], result


@pytest.mark.slow
def test_finds_the_taps_behind_relu_max_pool_and_zeroed_norms():
    def block():
        norm = nn.BatchNorm1d(C)
        nn.init.zeros_(norm.weight)
        return Apply(lambda x, body: (x + body(x)).relu(), nn.Sequential(nn.Conv1d(C, C, 5, padding=2), norm))

    (check,) = verified(seeded(lambda: nn.Sequential(nn.MaxPool1d(3, 2, 1), *(block() for _ in range(12)))))["checks"]
    assert bounds(check, "rf") == (3 + 12 * 4 * 2,) * 2
    assert bounds(check, "lookahead") == (1 + 12 * 2 * 2,) * 2


@pytest.mark.parametrize("length", [48, 3000])
def test_gives_a_witness_for_a_leak_at_the_border(length):
    result = verified(Left(7, mode="reflect"), (1, C, length))
    output, sample = result["checks"][0]["leak"].values()
    assert result["agrees"]
    assert output == 0 < sample <= 6


def test_nan_that_crosses_a_mask_is_no_leak():
    (check,) = verified(OPERATIONS["past", "masked_fill"])["checks"]
    assert (check["leak"], check["reads_ahead"]["least"]) == (None, False)


def test_measures_what_the_analysis_calls_unknown():
    through_numpy = Apply(lambda x, conv: conv(torch.from_numpy(x.numpy().copy())), nn.Conv1d(C, C, 3, 2, 1, 1))
    result = verified(through_numpy)
    (check,) = result["checks"]
    assert result["agrees"] is None
    assert [bounds(check, key) for key in ("rf", "jump", "lookahead")] == [(3, 3), (2, 2), (1, 1)]
    assert check["leak"] == {"output": 0, "input": 1}


@pytest.mark.parametrize(
    ("claim", "key"), [(rfcli.Window(3, before=2), "unforeseen"), (rfcli.Window(5, before=2, after=2), "unseen")]
)
@pytest.mark.parametrize("length", [48, 1000])
def test_a_wrong_rule_is_caught(claim, key, length, monkeypatch):
    class Smooth(nn.Module):
        def forward(self, x):
            return F.avg_pool1d(x, 3, 1, 1)

    monkeypatch.setitem(CUSTOM_RULES, Smooth, lambda _: claim)
    result = verified(nn.Sequential(Smooth()), (1, C, length))
    assert result["agrees"] is False
    assert result["checks"][0][key]


@pytest.mark.slow
def test_a_long_input_is_measured_by_a_few_outputs():
    model = seeded(lambda: nn.Sequential(nn.Conv1d(C, C, 4, 2, 1), nn.ConvTranspose1d(C, C, 3, 4, dilation=3)))
    (short,), (long,) = (verified(model, (1, C, length))["checks"] for length in (200, 20_000))
    assert long["outputs"] < 30 and long["probed"] == 20_000
    assert all(short[key] == long[key] and long[key]["agrees"] for key in ("rf", "holes", "jump", "lookahead"))


def test_a_path_that_has_no_gradient_and_drops_nan_is_found_in_a_long_input(monkeypatch):
    class Gated(nn.Module):
        def forward(self, x):
            return x + (x.roll(40, -1) > 0)

    monkeypatch.setitem(CUSTOM_RULES, Gated, lambda _: rfcli.Window(1))
    assert verified(nn.Sequential(Gated()), (1, C, 1000))["checks"][0]["unforeseen"]


def test_an_image_classifier_is_measured_before_its_head():
    model = nn.Sequential(
        nn.Conv2d(1, 2, (3, 5), 2), nn.ReLU(), nn.Conv2d(2, 2, 3, dilation=2), nn.AdaptiveAvgPool2d(1)
    )
    checks = verified(nn.Sequential(model, nn.Flatten()), (1, 1, 16, 16))["checks"]
    assert [(bounds(check, "rf"), bounds(check, "holes")) for check in checks] == [
        ((11, 11), (2, 2)),
        ((13, 13), (0, 0)),
    ]


def test_the_command_prints_both_sides_and_exits_1_on_disagreement(project):
    source = """
        import rfcli
        from torch import nn

        class Blur(nn.Conv1d):
            pass

        net = nn.Sequential(Blur(1, 1, 3, padding=1))
    """
    project("net.py", source)
    ran = run("verify", "net.py:net", "--shape", "1,1,32")
    assert ran.status == 0
    assert "analysis measured" in ran.words
    assert "output 0 changes when input 1 does" in ran.words
    project("net.py", source + "    rfcli.rule_for(Blur)(lambda blur: rfcli.Window(3, before=2))")
    ran = run("verify", "net.py:net", "--shape", "1,1,32")
    assert ran.status == 1
    assert "DIFFERS" in ran.out


@pytest.mark.parametrize(
    ("name", "key", "wanted"),
    [
        ("resized to a skip", "shape", lambda shape: shape[-1] % 4),
        ("batch_first forgotten", "shape", lambda shape: shape[0] == 2),
        ("a mask that loud scores outgrow", "scale", lambda scale: scale == 100),
    ],
)
def test_tries_the_gates_lengths_rows_and_scales(name, key, wanted):
    assert wanted(verified(MISTAKES[name].model, (1, C, 64))["leak"][key])


def test_takes_the_due_samples_from_the_measured_length_fn():
    (check,) = verified(MISTAKES["cut to a fixed length"].model, (1, C, 64))["checks"]
    assert check["leak"] == {"output": 0, "input": 2}
    assert check["leak_size"] > 0.1


def test_rounding_is_no_leak():
    result = verified(seeded(lambda: nn.Sequential(ThroughAnFFT(), Left(), nn.ReLU(), ThroughAnFFT(), Left())))
    assert (result["leak"], result["checks"][0]["leak"]) == (None, None)
