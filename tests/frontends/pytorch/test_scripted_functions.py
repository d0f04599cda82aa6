"""Scripted functions inside a Python model. Their code has no Python frames, so no hook sees their lines."""

import pytest
import torch
from helpers import errors
from torch import nn

import rfcli

pytestmark = pytest.mark.filterwarnings("ignore")
LEAK, SOUND = "x.roll(-1, -1)", "x.cumsum(-1)"


def calling(*lines):
    function = torch.jit.CompilationUnit("def f(x):\n" + "".join(f"    {line}\n" for line in lines)).f

    class Model(nn.Module):
        def forward(self, x):
            return function(x) + function(x.tanh())

    return Model()


@pytest.mark.parametrize(
    "lines",
    [
        [f"return {LEAK} if x.max() < 1e9 and x.min() < 1e9 and x.max() > 1e6 and not x.max() > 1e7 else {SOUND}"],
        ["values: List[float] = x.flatten().tolist()", f"return {LEAK} if values[-1] > 1e6 else {SOUND}"],
        [f"return {LEAK} if x.size(-1) > 3000 else {SOUND}"],
    ],
    ids=["nested conditions", "tolist", "a length"],
)
def test_a_rare_leak_does_not_pass(lines):
    assert errors(rfcli.check(calling(*lines), (1, 4, 32), layout="NCT").to_dict())


def test_a_branch_on_a_size_is_followed():
    model = calling("if x.dim() != 3:", "    raise ValueError('rank')", f"return {SOUND}")
    assert rfcli.check(model, (1, 4, 32), layout="NCT", max_length=64).passed


class Codec(nn.Module):
    def forward(self, x):
        return x.tanh()

    @torch.jit.export
    def scaled(self, x):
        values: list[float] = x.flatten().tolist()
        return x * 2 if max(values) < 30000 else x / 32768

    @torch.jit.export
    def long(self, x):
        return x.roll(-1, -1) if x.size(-1) > 3000 else x.tanh()


class Holder(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.codec, self.method = torch.jit.script(Codec()), method

    def forward(self, x):
        return getattr(self.codec, self.method)(x)


@pytest.mark.parametrize("method", ["forward", "scaled", "long"])
def test_every_compiled_method_is_examined(method):
    assert rfcli.check(Holder(method), (1, 4, 32), layout="NCT").passed == (method == "forward")
