"""Values that leave the tracer's sight."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import errors
from torch import nn
from traced import Apply, C, Left, check_model

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES


def unseen(work):
    """Like a C extension, another thread calls no operator that the tracer can see."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.inference_mode()(work)).result()


def flipped(x):
    return unseen(lambda: x.flip(-1))


def flipped_into(target, x):
    unseen(lambda: target.copy_(x.flip(-1)))
    return target


def through_shared_memory(x):
    array = np.zeros(x.shape, np.float32)
    torch.from_numpy(array).copy_(x)
    return x + torch.from_numpy(array[..., ::-1].copy())


def after_a_small_write(x):
    target = torch.zeros_like(x)
    target[..., 0] = 1
    return x + flipped_into(target, x)


def on_a_failed_assertion(x):
    try:
        torch._assert_async(x[0, 0, -1] > 100)
    except RuntimeError:
        return -x
    return x


def step_by_step(x, blank):
    result = blank(x)
    for step in range(x.shape[-1]):
        result[..., step] = x[..., step] * 2
    return result


def printing(x):
    print(f"{x.mean():.3f}", x)
    return x * torch.tensor(2.0) + 1


class IntoItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(1, C, 64))

    def forward(self, x):
        return x + flipped_into(self.scratch, x)


class Doubles(nn.Module):
    def forward(self, x):
        unseen(lambda: x.mul_(2))
        return x


GLOBAL_GAIN = torch.ones(C, 1)
ESCAPES = {
    "a new tensor": lambda x: x + flipped(x),
    "a new output": lambda x: (flipped(x), x + 1),
    "into empty": lambda x: x + flipped_into(torch.empty_like(x), x),
    "into zeros": lambda x: x + flipped_into(torch.zeros_like(x), x),
    "into ones": lambda x: x + flipped_into(torch.ones_like(x), x),
    "into a buffer": IntoItsBuffer(),
    "into a clone": lambda x: flipped_into(x.clone(), x),
    "into the input": lambda x: flipped_into(x, x).relu(),
    "then in place": lambda x: x + flipped_into(torch.empty_like(x), x).relu_(),
    "a new tensor, then in place": lambda x: x + flipped(x).relu_(),
    "then a view": lambda x: flipped_into(x.clone(), x).transpose(1, 2).reshape(1, 64, C).transpose(1, 2),
    "then step by step": lambda x: step_by_step(flipped_into(x.clone(), x), torch.zeros_like),
    "then to a list": lambda x: x * flipped(x).tolist()[0][0][0],
    "after a small write": after_a_small_write,
    "shared memory": through_shared_memory,
    "sparse": lambda x: x + x[0].to_sparse().to_dense(),
    "max": lambda x: x * max(x[0, 0]),
    "item": lambda x: x / x.max().item(),
    "tolist": lambda x: x * x[0, 0].tolist()[-1],
    "numpy": lambda x: torch.from_numpy(x.numpy()[..., ::-1].copy()),
    "asarray": lambda x: x * float(np.asarray(x).max()),
    "if": lambda x: x if x.sum() > 0 else -x,
    "a list": lambda x: x * torch.tensor([x[0, 0, -1]]),
    "an old constructor": lambda x: x * torch.Tensor([x.max()]),
    "indices": lambda x: x[..., (x[0, 0].abs() * 9).long().clamp(max=x.shape[-1] - 1)],
    "text to a number": lambda x: x / float(f"{x.max():.3f}"),
    "text to a tensor": lambda x: x / torch.tensor([float(str(x.max())[7:12])]),
    "an assertion": on_a_failed_assertion,
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_value_that_leaves_or_steers_is_unknown_and_fails(name):
    report = check_model(ESCAPES[name])
    assert (report["summary"]["reach"], report["summary"]["rf"], report["passed"]) == (["unknown"], [None], False)
    assert [rule for rule, _ in errors(report)] in (["unknown-op"], ["cross-check"])


@pytest.mark.parametrize("name", ["a new tensor", "into empty", "into zeros", "a new output"])
def test_an_extensions_result_is_unknown_even_where_no_causality_is_checked(name):
    assert rfcli.analyze(Apply(ESCAPES[name]), (1, C, 64), layout="NCW").reach == ("unknown",)


def test_unseen_work_behind_zero_weights_fails():
    conv = Left()
    nn.init.zeros_(conv.weight), nn.init.zeros_(conv.bias)
    assert not check_model(Apply(lambda x, conv: x + flipped_into(torch.zeros_like(x), conv(x)), conv))["passed"]


def test_a_bound_on_the_field_is_cross_checked_on_any_axis():
    def blurred(x):
        return unseen(lambda: x.copy_(torch.nn.functional.avg_pool2d(x, (1, 3), 1, (0, 1))))

    assert check_model(lambda x: x + 1, (1, C, 16, 16), max_rf=1)["cross_check"]["runs"]
    assert errors(check_model(lambda x: blurred(x + 1), (1, C, 16, 16), max_rf=1)) == [("cross-check", "add")]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.ones(3).sum().item(),
        lambda x: x * torch.from_numpy(np.random.rand(C, 1)),
        lambda x: x @ torch.from_numpy(np.triu(np.ones((x.shape[-1],) * 2, np.float32))),
        lambda x, gain=torch.ones(C, 1): x * gain,  # noqa: B008
        lambda x: x * GLOBAL_GAIN,
        lambda x: x if x.dim() == 3 and torch.ones(1) > 0 else x.flip(-1),
        lambda x: (x.mean(), torch.special.zeta(x, x).flip(-1), x + 1)[2],
        lambda x: (torch._assert_async(x.isfinite().all()), x + 1)[1],
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: step_by_step(x, torch.empty_like),
        lambda x: x + torch._efficientzerotensor(C, 1),
        printing,
    ],
)
def test_constants_may_leave_and_a_dead_branch_is_not_judged(function):
    assert check_model(function)["passed"]


@pytest.mark.slow
def test_a_rule_answers_for_the_unseen_work_of_its_own_module_only(monkeypatch):
    monkeypatch.setitem(CUSTOM_RULES, Doubles, lambda module: rfcli.Window())
    assert check_model(nn.Sequential(Left(), Doubles(), Left()))["passed"]
    assert not check_model(Apply(lambda x, doubles: doubles(flipped_into(x, x)), Doubles()))["passed"]


def test_a_branch_before_the_judged_layer_counts_though_a_later_value_escapes():
    def rescaled(x, conv):
        y = conv(x / 2 if x.max() > 1e6 else x)
        return y * y.numpy().max()

    assert errors(check_model(Apply(rescaled, Left()), layer="parts.0")) == [("unknown-op", "bool")]
