"""Each row of operations.py, and random stacks of them, as generated streams against the offline result."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from operations import OPERATIONS
from streamed import assert_equals_offline
from torch import nn
from traced import Apply, C, Left, module, seeded

import rfcli

REFUSED = {
    "conv circular": "copies the end",
    "pad circular": "copies the end",
    "roll forward": "copies the end",
    "first row masked throughout": "copies the end",
    "roll back": "is off by",
    "loop one ahead": "is off by",
    "half a turn and back": "no streaming rule",
    "flip twice": "no streaming rule",
    "loop over windows": "is in a loop",
    "loop over prefixes": "is in a loop",
    "loop over prefixes, one too long": "loop",
    "loop that grows": "loop",
}
"""Rows that read a bounded way ahead, and yet have no stream."""
APART = ("masked weight, in place", "nearest exact")
STREAMED = [key for key in OPERATIONS if key[0] != "global" and key[1] not in (*REFUSED, *APART)]
SEEDS = range(int(os.environ.get("RFCLI_FUZZ", 30)))


def model_of(key):
    return copy.deepcopy(module(OPERATIONS[key])).eval()


@pytest.mark.parametrize("key", STREAMED, ids=lambda key: key[1])
def test_an_operation_streams(key, tmp_path):
    model = model_of(key)
    live = rfcli.streaming(model, (1, C, 64))
    assert_equals_offline(live, model, (1, C, 64), folder=tmp_path)


@pytest.mark.parametrize("key", [key for key in OPERATIONS if key[0] == "global" or key[1] in REFUSED], ids=str)
def test_an_operation_is_refused_with_its_reason(key):
    with pytest.raises(rfcli.RfcliError, match=REFUSED.get(key[1], "whole time axis|copies the end|reads")):
        rfcli.streaming(model_of(key), (1, C, 64))


def test_a_stream_that_cannot_end_inside_a_hop_says_so_and_goes_on():
    model, x = model_of(("local", "nearest exact")), torch.randn(1, C, 64)
    live = rfcli.streaming(model, x.shape)
    first = live.push(x[..., :63])
    with pytest.raises(rfcli.RfcliError, match="cannot end after 63 steps"):
        live.flush()
    assert torch.cat([first, live.push(x[..., 63:]), live.flush()], 2).equal(model(x))


def random_stack(rng):
    """Returns the names of the rows too, for the failure message."""
    rows, names, parts, x = rng.choice([1, 1, 2]), [], [], torch.ones(1, C, 96)
    keys = [key for key in STREAMED if rows == 1 or key[1] != "conv unbatched"]
    while len(names) < 3:
        part = model_of(key := rng.choice(keys))
        with torch.no_grad():
            after, longer = part(x.clone()), part(F.pad(x, (0, 1)))
        if not 40 < after.shape[-1] < 200:
            continue
        if residual := after.shape == x.shape and longer.shape[-1] == x.shape[-1] + 1 and rng.random() < 0.4:
            part = Apply(lambda x, body: x + 0.5 * body(x), part)
        mode = rng.choice(["constant", "constant", "replicate", "reflect"])
        mix = seeded(lambda: Left(rng.randint(1, 3), rng.randint(1, 2), 1, mode, (after.shape[1], C)))  # noqa: B023
        names.append(f"{'residual ' * residual}{key[1]}, {mode} {mix.kernel_size[0]}")
        parts += [part, mix, nn.Softsign()]
        x = torch.ones(1, C, after.shape[-1])
    return names, nn.Sequential(*parts).eval(), (rows, C, 96)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_stack_streams_unless_the_gate_cannot_bound_it(seed, tmp_path):
    rng = random.Random(seed)
    names, model, shape = random_stack(rng)
    print(names, shape)
    try:
        live = rfcli.streaming(model, shape, max_length=600)
    except rfcli.RfcliError:
        assert not rfcli.check(model, shape, max_lookahead=90, max_length=600)
        return
    if rng.random() < 0.3:
        live = rfcli.streaming(model, shape, max_length=600, chunk=3 * live.hop)
    assert_equals_offline(live, model, shape, folder=tmp_path, seed=seed)
