"""Random stacks of the rows in operations.py, at random lengths and batch sizes, against brute force."""

import random
from fractions import Fraction
from functools import cache
from math import ceil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import errors
from operations import OPERATIONS
from oracle import length_function, measure, mixes_rows, reads_ahead, reads_by_nudging, with_weights
from torch import nn
from traced import Apply, C, Left, assert_window_agrees, check_model, module, over_steps, seeded, traced

import rfcli
from rfcli.analysis.evidence import CrossCheck
from rfcli.frontends.pytorch.registry import CUSTOM_RULES

SEEDS = range(80)
LEAST_SHARE_WITH_A_VERDICT = 0.9
PERIOD = 48


@cache
def part(key):
    return with_weights(module(OPERATIONS[key])).eval()


@cache
def shape_after(key, length, rows=1):
    """None if the row takes no such input."""
    try:
        with torch.no_grad():
            return part(key)(torch.ones(rows, C, length, dtype=torch.float64)).shape
    except RuntimeError:
        return None


def random_module(rng):
    """Returns the names of the operations too, for the failure message."""
    names, parts, length = [], [], rng.choice([96, 96, 97, 99, 102])
    shape = (rng.choice([1, 1, 2]), C, length)
    for _ in range(rng.randint(2, 3)):
        reach = rng.choices(["local", "past", "global"], [16, 3, 1])[0]
        keys = rng.sample(rows := [key for key in OPERATIONS if key[0] == reach], len(rows))
        key = next(key for key in keys if (after := shape_after(key, length, shape[0])) and 40 < after[-1] < 200)
        body, after = part(key), shape_after(key, length, shape[0])
        keeps_shape = all(shape_after(key, size) == (1, C, size) for size in (length, length + 1))
        if residual := keeps_shape and rng.random() < 0.3:
            body = Apply(lambda x, body: x + 0.5 * body(x), body)
        names.append("residual " * residual + key[1])
        # The convolution mixes the channels, so what the stack reads follows from what each part does.
        mix = seeded(lambda: Left(rng.randint(1, 2), rng.randint(1, 2), channels=(after[1], C)))  # noqa: B023
        parts += [body, nn.Sequential(mix, Apply(F.softsign))]
        length = after[-1]
    return names, nn.Sequential(*parts).double().eval(), shape


def reads_part_by_part(model, shape):
    """A nudge dies out behind a maximum or a saturated softmax, so each part is nudged by itself."""
    reads, x = np.eye(shape[-1], dtype=int), torch.ones(1, *shape[1:], dtype=torch.float64)
    for own in model:
        reads = np.minimum(reads_by_nudging(own, x.shape) @ reads, 1)
        with torch.no_grad():
            x = own(x)
    return reads > 0


def leak_somewhere(model, shape, jump, eaten, rng):
    """The conditions under which brute force finds a leak, if there are any."""
    for seed, scale, longer in ((None, 1, 0), (1, 100, 0), (2, 0.01, 0), (3, 1, 1), (4, 1, -1), (5, 1, 5)):
        other, length = with_weights(model, seed), shape[-1] + longer
        cuts = [1, 2, length - 1, *range(start := rng.randrange(3, length - 8), start + 6)]
        try:
            if reads_ahead(other, (*shape[:2], length), lambda n: ceil((n + 1) * jump + eaten) - 1, scale, cuts=cuts):
                return seed, scale, length
        except RuntimeError:
            continue  # It takes no such length.
    return None


@cache
def judged(seed):
    names, model, shape = random_module(random.Random(seed))
    return names, model, shape, check_model(model, shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_module_gets_no_wrong_number_and_no_wrong_verdict(seed):
    names, model, shape, report = judged(seed)
    print(names, shape)
    summary, rules = report["summary"], {rule for rule, _ in errors(report)}
    if summary["reach"] == ["unknown"]:
        assert not report["passed"]
        return
    shape = (shape[0], *report["input"])
    reads = reads_part_by_part(model, shape)
    if summary["reach"] == ["global"]:
        assert not report["passed"]
        assert reads[: len(reads) // 2 + 1, shape[-1] // 2 + 8 :].any()
        return
    measured = measure(reads, length_function(model, (1, *shape[1:])), PERIOD)
    assert_window_agrees(traced(model, shape), summary, reads, measured)
    leak = leak_somewhere(model, shape, Fraction(measured.jump), measured.eaten, random.Random(seed))
    if report["passed"]:
        assert (measured.leaks, leak) == (False, None)
        assert "conv unbatched" in " ".join(names) or not mixes_rows(model, shape)
    elif "batch-mixing" in rules:
        assert mixes_rows(model, shape)
    elif summary["causal"] is False and "soft-mask" not in rules:
        assert measured.leaks or leak


@pytest.mark.slow
def test_nearly_every_random_module_gets_a_verdict():
    unknown = [judged(seed)[0] for seed in SEEDS if judged(seed)[3]["summary"]["causal"] is None]
    assert len(unknown) <= (1 - LEAST_SHARE_WITH_A_VERDICT) * len(SEEDS), unknown


def causal_blocks():
    def attention(x):
        return x + F.scaled_dot_product_attention(x, x, x, is_causal=True)

    return [
        *(Left(kernel, dilation) for kernel, dilation in ((2, 1), (3, 2), (2, 5))),
        Apply(lambda x, conv: x + conv(x)[..., :-2].tanh(), nn.Conv1d(C, C, 3, padding=2)),
        Apply(lambda x, conv: x + F.interpolate(conv(x), scale_factor=2)[..., : x.shape[-1]], Left(3, stride=2)),
        over_steps(lambda x, rnn: x + rnn(x)[0], nn.GRU(C, C, batch_first=True)),
        over_steps(attention),
        nn.BatchNorm1d(C),
        nn.LeakyReLU(),
    ]


def leaks():
    def attention(x, hide):
        return x + hide(torch.tanh(x @ x.mT)).softmax(-1) @ x

    def later(x, beyond):
        return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1 + beyond)

    silent = nn.Conv1d(C, C, 3, padding=1, bias=False)
    nn.init.zeros_(silent.weight)
    return {
        "centered": nn.Conv1d(C, C, 3, padding=1),
        "reflected": Left(4, mode="reflect"),
        "rolled": Apply(lambda x: x + x.roll(1, -1)),
        "norm": nn.GroupNorm(1, C),
        "peak": Apply(lambda x: x / x.abs().amax(-1, keepdim=True)),
        "behind zero weights": Apply(lambda x, conv: x + conv(x), silent),
        "backwards": over_steps(lambda x, rnn: rnn(x)[0], nn.GRU(C, C // 2, batch_first=True, bidirectional=True)),
        "mask off by one": over_steps(lambda x: attention(x, lambda s: s.masked_fill(later(x, 1), -torch.inf))),
        "zeros for a mask": over_steps(lambda x: attention(x, torch.tril)),
        "one phase": Apply(
            lambda x: x + F.interpolate(F.avg_pool1d(x, 2, ceil_mode=True), scale_factor=2)[..., : x.shape[-1]]
        ),
        "some lengths": Apply(lambda x, conv: x + F.interpolate(conv(x), size=x.shape[-1]), Left(4, stride=4)),
        "rows": over_steps(lambda x, rnn: rnn(x)[0], nn.GRU(C, C)),
    }


class ClaimsToBeCausal(nn.Sequential):
    pass


@pytest.mark.parametrize("witness", ["trace", "cross-check"])
@pytest.mark.parametrize("seed", range(48))
@pytest.mark.slow
def test_either_witness_alone_finds_a_planted_leak(seed, witness, monkeypatch):
    rng, (name, leak) = random.Random(seed), list(seeded(leaks).items())[seed % 12]
    blocks = rng.sample(seeded(causal_blocks), 3)
    if witness == "trace":
        monkeypatch.setattr("rfcli.gate.probe_witness.cross_check", lambda *_: CrossCheck(0))
    else:
        monkeypatch.setitem(CUSTOM_RULES, ClaimsToBeCausal, lambda _: rfcli.Scan())
    assert check_model(ClaimsToBeCausal(*blocks))["passed"]
    blocks.insert(rng.randint(0, 3), leak)
    report = check_model(ClaimsToBeCausal(*blocks))
    assert (report["passed"], report["summary"]["causal"]) == (False, False), name
    assert bool(report["cross_check"] and report["cross_check"]["witness"]) == (witness == "cross-check")
