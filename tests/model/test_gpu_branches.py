"""The ways in which a model chooses its branch for a GPU, and kernels that never run."""

import importlib
import sys

import pytest
import torch
from helpers import run
from torch import nn

import rfcli

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without a GPU"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available"),
]
NET = """
import torch
{top}
class Net(torch.nn.Module):
    kernel = None

    def __init__(self):
        super().__init__()
        self.flag = {flag}

    def forward(self, x):
        q = x[:, :, None]
        {body}
"""
FLASH = "from flash_attn import flash_attn_func"
OPTIONAL = "try:\n    from {} import flash_attn_func\nexcept ImportError:\n    flash_attn_func = None"
BRANCH = "return flash_attn_func(q, q, q, causal={causal}).flatten(2) if {test} else x.cumsum(1)"
SHAPE = ("--shape", "1,12,4", "--layout", "NTC")
OPTIONS = {"shape": (1, 12, 4), "layout": "NTC", "max_length": 20}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(body, top=FLASH, flag="None"):
        (tmp_path / "branching.py").write_text(NET.format(top=top, flag=flag, body=body))
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("branching", None)


def check(*options):
    return run("check", "branching.py:Net", *SHAPE, "--max-length", 70, *options)


@pytest.mark.parametrize(
    "test",
    [
        "q.dtype in (torch.float16, torch.bfloat16)",
        "q.is_cuda and q.dtype == torch.float16",
        "q.dtype != torch.float32",
        "torch.is_autocast_enabled()",
        "torch.cuda.device_count() > 0",
        "q.is_cuda and q.shape[1] > 40",
        "q.shape[1] > 40 and q.is_cuda",
        "q.shape[1] == 64 and q.is_cuda",
        "self.training and q.shape[1] > 40 and q.is_cuda",
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_the_branch_for_a_gpu_is_taken(write, test, causal):
    write(BRANCH.format(causal=causal, test=test))
    before = torch.is_autocast_enabled, torch.cuda.device_count, torch.cuda.is_available
    ran = check()
    assert ran.status == (not causal), ran.out + ran.err
    assert ("a stand-in for flash_attn" if causal else "on a GPU") in ran.words
    assert before == (torch.is_autocast_enabled, torch.cuda.device_count, torch.cuda.is_available)


def test_half_precision_does_not_hide_the_branch_for_float32(write):
    write(BRANCH.format(causal=False, test="q.is_cuda and q.dtype == torch.float32"))
    assert check().status == 1


@pytest.mark.parametrize(("branch", "status"), [("x.flip(1)", 1), ("x * 2", 0)])
def test_a_long_branch_without_kernels(write, branch, status):
    write(f"return {branch} if x.shape[1] > 40 and x.is_cuda else x.cumsum(1)", top="")
    assert check().status == status


def test_a_branch_that_cannot_run_at_some_lengths_is_named(write):
    write("return x.is_missing if x.is_cuda and x.shape[1] > 40 else x.cumsum(1)", top="")
    assert "its branch for a GPU cannot run here" in check().words


@pytest.mark.parametrize("flag", ["torch.cuda.is_available()", "torch.ones(1).cuda().is_cuda"])
def test_a_choice_in_the_build(write, flag):
    write(BRANCH.format(causal=False, test="self.flag"), flag=flag)
    ran = check()
    assert ran.status == 2 and "never called a kernel" in ran.err
    write("return x.flip(1) if self.flag else x.cumsum(1)", top="", flag=flag)
    assert "built as for a machine without a GPU" in check().words
    write(BRANCH.format(causal=True, test="True"), flag=flag)
    assert check().status == 0


def test_a_kernel_that_no_run_calls_is_named(write):
    write(BRANCH.format(causal=False, test="self.flag"))
    assert "its calls of flash_attn never ran" in check().words


def test_flash_attention_3_is_named(write):
    write(BRANCH.format(causal=False, test="flash_attn_func"), top=OPTIONAL.format("flash_attn_interface"))
    assert "its branch for flash_attn_interface not run" in check().words


@pytest.mark.parametrize("stand_ins", [{"flash_attn": None}, {"flahs.attn": torch.clone}])
def test_a_stand_in_that_never_runs_is_an_error(write, stand_ins):
    write(BRANCH.format(causal=False, test="flash_attn_func"), top=OPTIONAL.format("flash_attn"))
    with pytest.raises(rfcli.RfcliError, match="never ran"):
        rfcli.check(importlib.import_module("branching").Net(), stand_ins=stand_ins, **OPTIONS)


def test_a_launch_whose_error_is_caught_does_not_pass(write):
    top = "import triton\n@triton.jit\ndef kernel(x):\n    pass"
    write("try: kernel[(1,)](x)\n        except Exception: return x.cumsum(1)", top=top)
    ran = check()
    assert ran.status == 2 and "branching.kernel cannot run here" in ran.err


def test_the_figures_say_which_branch_they_are_of(write):
    for test, has_note in (("q.is_cuda", True), ("True", False)):
        write(BRANCH.format(causal=True, test=test))
        assert ("its branch for a CPU" in run("analyze", "branching.py:Net", *SHAPE).words) == has_note


def test_a_kernel_that_the_model_caches_is_forgotten(write):
    lines = ("if not Net.kernel:", f"    {FLASH}", "    Net.kernel = [flash_attn_func]")
    write("\n        ".join((*lines, "return Net.kernel[0](q, q, q, causal=True)")), top="")
    model = importlib.import_module("branching").Net()
    assert rfcli.check(model, **OPTIONS).passed
    assert model.kernel is None


class Exported(nn.Module):
    @torch.jit.export
    def other(self, x):
        return x.flip(1) if x.is_cuda else x

    def forward(self, x):
        return x.cumsum(1)


class Compares(nn.Module):
    def forward(self, x):
        return x.cumsum(1) if x.device == torch.device("cpu") else x.flip(1)


class Creates(nn.Module):
    def forward(self, x):
        return x.cumsum(1) + torch.ones(4, device=x.device)


@pytest.mark.parametrize(("kind", "is_named"), [(Exported, True), (Compares, True), (Creates, False)])
def test_a_scripted_branch_is_named(kind, is_named):
    report = rfcli.check(torch.jit.script(kind()), **OPTIONS)
    assert ("its scripted branch" in " ".join(str(report).split())) == is_named


def test_only_a_pass_needs_the_kernels_to_have_run(write):
    write(BRANCH.format(causal=False, test="self.flag"), flag="torch.cuda.is_available()")
    assert run("analyze", "branching.py:Net", *SHAPE).status == 0
    write("return x", top=OPTIONAL.format("flash_attn"))
    assert check("--no-causal", "--max-rf", 9).status == 0
    assert check("--no-causal", "--max-rf", 9, "--stand-in", "flash_attn").status == 2


@pytest.mark.parametrize(
    ("statement", "may_branch"),
    [
        ("y = torch.zeros(4, device=x.device)", False),
        ("y = torch.zeros(4).to(x.device)", True),
        ("y = str(x.device)", True),
        ("y = torch.zeros(4, device=x.device).device", True),
        ("y = torch.zeros(4, device=x.device.type)", True),
    ],
)
def test_a_device_that_only_places_a_tensor_costs_no_further_lengths(write, statement, may_branch):
    write(f"{statement}; return x.cumsum(1) if self.flag != 'cuda' else x", top="")
    assert ("on a GPU, at a length of 9" in check("-v").err) == may_branch


def test_a_branch_beside_a_placement_is_taken_at_each_length(write):
    branch = "x.flip(1) if x.shape[1] > 40 and x.device.type == 'cuda' else x.cumsum(1)"
    write(f"return torch.zeros(4, device=x.device) + ({branch})", top="")
    assert check().status == 1


@pytest.mark.parametrize("test", ["x.is_cuda", "x.device.type == 'cuda'"])
def test_a_branch_for_only_some_lengths_is_found(write, test):
    write(f"return x.flip(1) if x.shape[1] % 64 == 0 and {test} else x.cumsum(1)", top="")
    assert "on a GPU, at a length of 64" in run("check", "branching.py:Net", *SHAPE).words


def test_a_placement_leads_to_such_a_branch_in_a_costly_model(write, monkeypatch):
    monkeypatch.setattr("rfcli.gate.scenarios.is_cheap", lambda baseline: False)
    branch = "x.flip(1) if x.shape[1] % 64 == 0 and x.device.type == 'cuda' else x.cumsum(1)"
    write(f"return torch.zeros(4, device=x.device) + ({branch})", top="")
    assert "on a GPU, at a length of 64" in run("check", "branching.py:Net", *SHAPE).words


def test_a_device_that_the_users_own_object_keeps_is_followed(write):
    top = "class Cache:\n    def to(self, device):\n        self.device = device\n        return self"
    branch = "x.flip(1) if cache.device.type == 'cuda' and x.shape[1] > 40 else x.cumsum(1)"
    write(f"cache = Cache().to(x.device); return {branch}", top=top)
    assert check().status == 1
