"""Whatever a model does while it runs, and whatever fails, it comes back as it was."""

import random
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn
from traced import C, Left

import rfcli

SHAPE = (1, C, 64)


class Frozen(OrderedDict):
    """As the configs of diffusers are."""

    def refuse(self, *args, **kwargs):
        raise TypeError("read-only")

    update = pop = __delitem__ = __copy__ = refuse


class Cache:
    def __init__(self):
        self.frames, self.count = deque([0]), 0


class Restless(nn.Module):
    def __init__(self, fails=False):
        super().__init__()
        self.norm, self.dropout, self.conv = nn.BatchNorm1d(C), nn.Dropout().eval(), Left()
        self.gain = nn.Parameter(torch.zeros(C, 1))
        self.register_buffer("calls", torch.zeros(1))
        self.config, self.cache, self.seen, self.kinds = Frozen(width=C, depth=2), Cache(), {"inputs": []}, set()
        self.fails = fails

    def forward(self, x):
        self.calls += 1 + random.random() + np.random.rand()
        self.conv.weight.data *= 2
        self.seen["inputs"].append(x)
        self.kinds.add(x.dtype)
        self.cache.frames.append(1)
        self.cache.count += 1
        self.last = x
        if self.fails:
            raise ValueError("no")
        return self.conv(self.dropout(self.norm(x))) * self.gain + torch.randn_like(x)


def state(model):
    return {
        "tensors": {key: value.tolist() for key, value in model.state_dict().items()},
        "modules": [(module.training, len(module._forward_hooks), list(vars(module))) for module in model.modules()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "held": repr([getattr(model, name, None) for name in ("config", "seen", "kinds")]),
        "cache": repr(vars(model.cache)) if hasattr(model, "cache") else None,
    }


def test_a_model_that_changes_itself():
    model = Restless()
    model.norm.register_forward_hook(lambda *_: None)
    before = state(model)
    assert rfcli.check(model, SHAPE).passed
    assert state(model) == before
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_model_that_raises():
    model = Restless(fails=True)
    before = state(model)
    with pytest.raises(rfcli.RfcliError, match="ValueError"):
        rfcli.check(model, SHAPE)
    assert state(model) == before


def test_a_model_that_merges_an_adapter_for_eval_mode():
    class Adapted(Left):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -1 if mode else 1
                self.merged = not mode
            return super().train(mode)

    model = Adapted()
    before = state(model)
    assert rfcli.check(model, SHAPE).passed
    assert (state(model), model.merged) == (before, False)


@pytest.mark.parametrize("length", [64, 1 << 20])
def test_the_count_of_threads_is_put_back(length):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        rfcli.analyze(nn.Conv1d(4, 1, 3), (1, 4, length))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
