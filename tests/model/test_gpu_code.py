"""GPU code without a GPU: devices, stand-ins, and what is left of them afterwards. Also --method and bad arguments."""

import builtins
import sys

import numpy as np
import pytest
import torch
from helpers import run
from torch import nn

import rfcli
from rfcli.model import flash_attention, state_space

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without a GPU")
NET = """
import torch
import torch.nn.functional as F
{top}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.part = {part}

    def forward(self, x):
        q = x[:, :, None]
        {body}
"""
FLASH = "from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache"
OPTIONAL = "try:\n    from flash_attn import flash_attn_func\nexcept ImportError:\n    flash_attn_func = None"
TRITON = "import triton\n@triton.jit\ndef kernel(x, out):\n    pass"
LAUNCH = "out = torch.empty_like(x); kernel[(1,)](x, out, num_warps=2); return out"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(body, *options, top="", part="None"):
        (tmp_path / "gpu_net.py").write_text(NET.format(top=top, part=part, body=body))
        return run("check", "gpu_net.py:Net", "--shape", "1,12,4", "--layout", "NTC", "--max-length", 20, *options)

    return check


@pytest.mark.parametrize(
    ("top", "part", "body"),
    [
        (
            "ONE = torch.ones(4, device='cuda')",
            "torch.nn.Linear(4, 4).cuda()",
            "return self.part(y.to('cuda:0')) * ONE",
        ),
        ("", "None", "assert x.is_cuda\n        torch.cuda.synchronize(); return y.cuda()"),
        ("", "torch.nn.Linear(4, 4)", "with torch.autocast('cuda', torch.bfloat16): return self.part(y.bfloat16())"),
        (FLASH, "None", "return flash_attn_func(q, q, q, window_size=(3, LEAKS))"),
        (FLASH, "None", "return flash_attn_func(q, q, q, causal=not (LEAKS and x.is_cuda))"),
        (
            FLASH,
            "None",
            "n, q = x.shape[1], q.flatten(0, 1); cu = torch.arange(len(x) + 1) * n; "
            "return flash_attn_varlen_func(q, q, q, cu, cu, n, n, causal=not LEAKS).view_as(x)",
        ),
        ("from mamba_ssm import Mamba", "Mamba(4, 2)", "return self.part(y)"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("leaks", [0, 1])
def test_gpu_code_gets_its_verdict(check, top, part, body, leaks):
    before = builtins.__import__, list(sys.meta_path), torch.cuda.is_available
    ran = check(
        f"y = F.pad(x[:, 1:], (0, 0, 0, 1)) if LEAKS else x\n        {body}", top=f"{top}\nLEAKS = {leaks}", part=part
    )
    assert ran.status == leaks, ran.out + ran.err
    assert "not causal" in ran.words if leaks else ("a stand-in for" in ran.words) == ("import" in top)
    assert before == (builtins.__import__, sys.meta_path, torch.cuda.is_available)
    assert not {"flash_attn", "mamba_ssm"} & set(sys.modules)


def test_a_fallback_is_checked_and_the_other_branch_is_named(check):
    body = "return flash_attn_func(q, q, q) if flash_attn_func else x"
    ran = check(body, top=OPTIONAL)
    assert ran.status == 0 and "its branch for flash_attn not run" in ran.words
    assert check(body, "--stand-in", "flash_attn", top=OPTIONAL).status == 1
    assert check("return x if flash_attn_func else x.flip(1)", top=OPTIONAL).status == 1


def test_an_argument_that_is_not_modelled_never_passes(check):
    ran = check("return flash_attn_func(q, q, q, causal=True, sink=1)", top=FLASH)
    assert ran.status == 2 and "sink" in ran.err and "--stand-in" in ran.err
    assert check("return flash_attn_func(q, q, q, causal=True, return_attn_probs=self.training)", top=FLASH).status


@pytest.mark.parametrize(
    ("top", "body", "name"),
    [("import my_ext", "return my_ext.op(x, x.clone())", "my_ext.op"), (TRITON, LAUNCH, "gpu_net.kernel")],
)
def test_a_kernel_of_ones_own(check, tmp_path, top, body, name):
    ran = check(body, top=top)
    assert ran.status == 2 and "--stand-in" in ran.err
    (tmp_path / "plain.py").write_text("good = lambda x, out: out.copy_(x)\nbad = lambda x, out: out.copy_(x.flip(1))")
    ran = check(body, "--stand-in", f"{name}=plain.py:good", top=top)
    assert ran.status == 0 and f"a stand-in for {name}" in ran.words, ran.err
    assert check(body, "--stand-in", f"{name}=plain.py:bad", top=top).status == 1


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (2, 5), (5, 2)])
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_attention_is_aligned_at_the_bottom_right(queries, keys, softcap):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, queries, 4, 3), torch.randn(2, 1, keys, 2, 3)
    result = flash_attention.flash_attn_func(q, k, v, causal=True, window_size=(1, 7), softcap=softcap)
    for step, head in np.ndindex(queries, 4):
        read = [key for key in range(keys) if -1 <= key - (step + keys - queries) <= 0]
        scores = k[0, read, head // 2] @ q[0, step, head] / 3**0.5
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        torch.testing.assert_close(result[0, step, head], scores.softmax(0) @ v[0, read, head // 2])


def test_a_convolution_starts_anew_in_each_sequence():
    torch.manual_seed(0)
    x, conv = torch.randn(1, 2, 7), nn.Conv1d(2, 2, 3, padding=2, groups=2)
    result = state_space.causal_conv1d_fn(x, conv.weight[:, 0], conv.bias, torch.tensor([[0, 0, 0, 1, 1, 1, 1]]))
    torch.testing.assert_close(result, torch.cat([conv(part)[..., :-2] for part in x.split([3, 4], -1)], -1))


class Codec(nn.Module):
    example_input_array = torch.ones(1, 2, 16)

    def encode(self, audio):
        return audio.cumsum(-1)

    def forward(self, x):
        return x.flip(-1)


def test_another_method_on_lightnings_example():
    assert rfcli.check(Codec(), layout="NCT", method="encode", max_length=np.int64(32)).passed
    assert not rfcli.check(Codec(), (np.int64(1), 2, 16), layout="NCT", max_length=32).passed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "encod"}, "Did you mean 'encode'"),
        ({"causal": "no"}, "causal: expected True or False"),
        ({"args": [1]}, "args: expected a dict"),
        ({"ignore": ["holes"]}, "ignore: expected"),
        ({"segments": 5}, "segments: expected"),
        ({"max_lenght": 5}, "Did you mean 'max_length'"),
        ({"chunk": 10**11}, "--chunk may be at most"),
        ({"state": (1, 10**11)}, "too large"),
        ({"shape": torch.ones(2, 8).to_sparse()}, "sparse"),
        ({"stand_ins": {"a.b": 3}}, "a stand-in is given as"),
    ],
)
def test_a_bad_argument_is_named(options, words):
    with pytest.raises(rfcli.RfcliError, match=words):
        rfcli.check(Codec(), **options)
