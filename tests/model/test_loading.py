from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import errors, run
from torch import nn
from traced import Apply, C, Left, assert_agrees, check_model

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES

NETS = """
    from helper import WIDTH
    from torch import nn

    print("importing")


    class Net(nn.Module):
        def __init__(self, kernel=3):
            super().__init__()
            self.conv = nn.Conv1d(WIDTH, WIDTH, kernel)

        def forward(self, x):
            print("running", x[0, 0, :2])
            return self.conv(x)


    def factory(kernel=5):
        return Net(kernel)


    built = Net(7)
    dense = nn.Sequential(nn.Linear(6, 6))
"""


@pytest.fixture
def nets(project):
    project("code/helper.py", "WIDTH = 2")
    project("code/nets.py", NETS)


@pytest.mark.parametrize(
    ("args", "rf"),
    [
        (["Net"], 3),
        (["factory"], 5),
        (["built"], 7),
        (["Net", "--arg", "kernel=9"], 9),
        (["factory", "--arg", "kernel=(4,)"], 4),
    ],
)
def test_a_class_a_factory_or_an_instance_and_what_it_prints_stays_out_of_the_json(nets, args, rf):
    ran = run("check", f"code/nets.py:{args[0]}", *args[1:], "--format", "json")
    assert (ran.status, ran.json["summary"]["rf"]) == (0, [rf])
    assert "importing" in ran.err
    assert "1,2,1920 (NCT), is a guess from conv" in ran.json["notes"][0]


def test_a_module_in_a_package(project):
    project("pack/__init__.py", "")
    project("pack/parts.py", "from torch.nn import Conv1d")
    project("pack/nets.py", "from .parts import Conv1d\nnet = Conv1d(1, 1, 3)")
    assert [run("check", target).status for target in ("pack.nets:net", "pack/nets.py:net")] == [0, 0]


@pytest.mark.parametrize(
    ("args", "parts"),
    [
        (["code/nets.py:Nett"], ["'Net'"]),
        (["code/nets.py"], ["code/nets.py:MyModel"]),
        (["code/nets.py:Net", "--arg", "kernal=3"], ["'kernel'"]),
        (["code/nets.py:Net", "--shape", "1,5,9"], ["code/nets.py:14", "module conv (Conv1d)", "1,5,9 (NCT)"]),
        (["code/nets.py:Net", "--arg", "kernel=x"], ["code/nets.py:10"]),
        (["code/nets.py:dense"], ["--shape"]),
        (["code/nets.py:Net", "--shape", "1,2,9", "--layout", "NCX"], ["X is none of"]),
    ],
)
def test_a_model_that_cannot_run_gets_one_message(nets, args, parts):
    ran = run("check", *args)
    assert (ran.status, ran.out) == (2, "")
    assert all(part in ran.err for part in parts), ran.err
    assert "Traceback" not in ran.err


def test_suggests_the_other_layout(nets):
    assert "--layout NTC" in run("check", "code/nets.py:dense", "--shape", "1,9,6").words
    assert run("check", "code/nets.py:dense", "--shape", "1,9,6", "--layout", "NTC").status == 0


def test_tokens_and_several_inputs():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.conv = nn.Embedding(9, C), Left(3)

        def forward(self, tokens, signal, speaker):
            return self.conv(self.words(tokens).mT) + F.pad(signal, (-1, 1)) + speaker[..., None]

    report = check_model(Net(), (1, 20), (1, C, 20), (1, C), layout=("NT", "NCT", "NC"))
    assert (report["summary"]["rf"], errors(report)) == ([4], [("future-padding", "pad")])


@dataclass
class Pair:
    early: torch.Tensor
    late: torch.Tensor


@pytest.mark.parametrize("wrap", [lambda a, b: (a, b), lambda a, b: {"a": a, "more": [b, None]}, Pair])
def test_each_output_is_judged(wrap):
    report = check_model(Apply(lambda x, a, b: wrap(a(x), b(x)), Left(3), nn.Conv1d(C, C, 5, padding=2)))
    assert [output["rf"] for output in report["outputs"]] == [[3], [5]]
    assert errors(report) == [("future-padding", "parts.1")]


@pytest.mark.parametrize(
    ("head", "passes"),
    [
        (lambda x, dense: dense(x.mean(-1)), True),
        (lambda x, dense: dense(x[..., -1]), True),
        (lambda x, dense: dense(F.adaptive_max_pool1d(x, 1).flatten(1)), True),
        (lambda x, dense: x.flatten(1) @ torch.ones(C * 64, 64), False),
        (lambda x, dense: dense(x.mean(-1))[..., None].expand(-1, -1, 64), False),
        (lambda x, dense: x.mean((1, 2))[:, None].expand(-1, 64), False),
        (lambda x, dense: x.mean((1, 2))[:, None] * torch.arange(64), False),
        (lambda x, dense: x.amax(-1, keepdim=True).repeat(1, 1, 64), False),
    ],
)
def test_a_classifier_is_judged_before_its_head_but_a_signal_is_judged_itself(head, passes):
    assert check_model(Apply(lambda x, conv, dense: head(conv(x), dense), Left(5), nn.Linear(C, 3)))["passed"] == passes


def test_a_crop_to_a_fixed_length_buys_no_time():
    centered = nn.Conv1d(C, C, 3, padding=1)
    assert check_model(Apply(lambda x, conv: conv(x)[..., :-1], centered))["passed"]
    assert not check_model(Apply(lambda x, conv: conv(x)[..., :60], centered))["passed"]


def u_net(x, *levels):
    if not levels:
        return x
    below = F.interpolate(u_net(levels[0](x), *levels[1:]), scale_factor=2)
    return x + below[..., : x.shape[-1]]


@pytest.mark.parametrize("length", range(96, 104))
@pytest.mark.parametrize("centered", range(4))
def test_a_crop_to_the_length_of_a_skip_buys_no_time(centered, length):
    levels = (nn.Conv1d(C, C, 3, 2, 1) if level == centered else Left(3, stride=2) for level in range(3))
    summary = assert_agrees(Apply(u_net, *levels), (1, C, length), period=8)
    assert summary["causal"] == (centered == 3)


@pytest.mark.parametrize("length", [96, 97, 99])
@pytest.mark.parametrize("crop", [lambda y, x: y[..., :-4], lambda y, x: y[..., : x.shape[-1]]])
def test_a_codec_that_trims_its_overhang(crop, length):
    model = Apply(lambda x, down, up: crop(up(down(x)), x), Left(8, stride=4), nn.ConvTranspose1d(C, C, 8, 4))
    assert assert_agrees(model, (1, C, length))["causal"]


def test_a_pool_to_a_fixed_size_depends_on_the_whole_length():
    assert check_model(nn.AdaptiveAvgPool1d(16))["summary"]["reach"] == ["global"]


def test_a_registered_rule_makes_an_operation_known(monkeypatch):
    class Median(nn.Module):
        width = 5

        def forward(self, x):
            windows = np.lib.stride_tricks.sliding_window_view(x.numpy(), self.width, -1)
            return torch.from_numpy(np.median(windows, -1))

    model = nn.Sequential(Left(3), Median())
    assert not check_model(model)["passed"]
    monkeypatch.setitem(CUSTOM_RULES, Median, None)
    rfcli.rule_for(Median)(lambda median: rfcli.Window(median.width))
    assert (check_model(model)["summary"]["rf"], check_model(model)["passed"]) == ([7], True)
    rfcli.rule_for(Median)(lambda median: rfcli.Window(3))
    with pytest.raises(rfcli.RfcliError, match="gives a length of 62, but the result has 60"):
        check_model(model)


def test_a_rule_for_an_operator_that_takes_a_list_is_unknown(monkeypatch):
    monkeypatch.setitem(CUSTOM_RULES, torch.ops.aten.einsum, lambda *args, **kwargs: rfcli.Window())
    report = check_model(lambda x: torch.einsum("bct,dc->bdt", x, torch.ones(4, x.shape[1])))
    assert errors(report) == [("unknown-op", "einsum")]


def test_a_rule_for_a_custom_operator(monkeypatch):
    @torch.library.custom_op("rfcli_tests::advance", mutates_args=())
    def advance(x: torch.Tensor, steps: int) -> torch.Tensor:
        return F.pad(x, (-steps, steps))

    assert errors(check_model(lambda x: advance(x, 2))) == [("unknown-op", "advance")]
    monkeypatch.setitem(CUSTOM_RULES, torch.ops.rfcli_tests.advance, lambda x, n: rfcli.Window(before=-n, after=n))
    assert check_model(lambda x: advance(x, 2))["summary"]["lookahead"] == 2


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model():
    assert check_model(torch.jit.script(nn.Sequential(nn.Conv1d(C, C, 5, padding=2))))["summary"]["lookahead"] == 2
