"""Plants one fault in a random causal model. The findings must name that line, and no other."""

import os
import random

import pytest
from oracle import reads_ahead, with_weights

import rfcli

HEADER = """import torch
import torch.nn.functional as F
class Net(torch.nn.Module):
    def forward(self, x):
"""
# Written out, so that each operator's place is the line of its block.
CONV = "F.conv1d({}, torch.ones(2, 2, {k}, dtype=x.dtype) / {k}, dilation={d}{})"
UP = "F.conv_transpose1d({}, torch.ones(2, 2, {}, dtype=x.dtype) / 2, stride={})"


def block(rng):
    """Gives the lines of a causal block, each with the mistakes that can be made in its place."""
    k, d, s = rng.randint(2, 4), rng.randint(1, 3), rng.choice([2, 4])
    p = (k - 1) * d

    def conv(x, more=""):
        return CONV.format(x, more, k=k, d=d)

    padded = [(f"y = F.pad(x, ({p}, 0))", [f"y = F.pad(x, (0, {p}))", f"y = F.pad(x, ({p - 1}, 1))"])]
    cropped = (f"y = y[..., :-{p}]", [f"y = y[..., {p}:]"])
    down = f"y = F.conv1d(F.pad(x, ({s - 1}, 0)), torch.ones(2, 2, {s}, dtype=x.dtype), stride={s})"
    return rng.choice(
        [
            [*padded, (f"x = {conv('y')}.tanh()", [])],
            [*padded, (f"x = x + {conv('y')}", [])],
            [(f"y = {conv('x', f', padding={p}')}", []), cropped, ("x = x + y", [])],
            [(f"y = {UP.format('x', p + 1, 1)}", []), cropped, ("x = y", [])],
            [(f"y = {UP.format('x', p + 1, 1)} - {UP.format('x.tanh()', p + 1, 1)}", []), cropped, ("x = y", [])],
            [
                (down, [down.replace(f"({s - 1}, 0)", f"(0, {s - 1})")]),
                (f"y = {UP.format('y', 2 * s, s)}", []),
                ("y = y[..., : x.shape[-1]]", [f"y = y[..., {s} : x.shape[-1] + {s}]"]),
                ("x = x + y", []),
            ],
            [
                (down, []),
                (f"y = F.pad(y, ({p}, 0))", [f"y = F.pad(y, ({p - 1}, 1))"]),
                (f"y = F.interpolate({conv('y')}, scale_factor={s})", []),
                ("x = x + y", []),
            ],
            [(f"y = F.pad(x, ({p}, {p}))", []), (f"y = {conv('y')}", []), cropped, ("x = y", [])],
            [
                (f"y = F.avg_pool1d(x, {s})", []),
                (f"y = y.repeat_interleave({s}, -1)", []),
                (f"y = F.pad(y, ({s - 1}, {1 - s}))", []),
                ("x = x + y", []),
                *padded,
                (f"x = {conv('y')}", []),
            ],
            [("x = x - x.cumsum(-1) / 50", ["x = x - x.mean(-1, keepdim=True)"])],
            [("x = x + F.pad(x, (1, -1))", ["x = x + F.pad(x, (-1, 1))", "x = x + x.roll(1, -1)"])],
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("RFCLI_FUZZ", 120))))
def test_the_findings_name_the_planted_line_alone(seed, project):
    rng = random.Random(seed)
    lines = [line for _ in range(rng.randint(2, 6)) for line in block(rng)]
    planted = rng.choice([index for index, (_, mistakes) in enumerate(lines) if mistakes])
    body = [rng.choice(mistakes) if index == planted else right for index, (right, mistakes) in enumerate(lines)]
    source = HEADER + "".join(f"        {line}\n" for line in (*body, "return x"))
    scope = {}
    exec(source, scope)
    assert reads_ahead(with_weights(scope["Net"]()), (1, 2, 128), lambda n: n)
    project("net.py", source)
    named = {own.place.line for own in rfcli.check("net.py:Net", (1, 2, 128)).findings if own.severity == "error"}
    assert named == {HEADER.count("\n") + 1 + planted}, source
