"""Mangled specs and odd options never crash. RFCLI_FUZZ=N runs N seeds."""

import os
import random
import re

import pytest
from helpers import CONFIGS, run

from rfcli.frontends.spec import schema
from rfcli.frontends.spec.entries import BLOCKS, TYPES

SEEDS = range(int(os.environ.get("RFCLI_FUZZ", 150)))
SPECS = [
    path.read_text() for path in sorted(CONFIGS.glob("*.yaml")) if "resnet" not in path.name and "vgg" not in path.name
]
VALUES = [
    *(
        "0",
        "-1",
        "1",
        "2",
        "3",
        "7",
        "64",
        "2.5",
        "1e3",
        "1/2",
        "010",
        "0x1",
        "nan",
        "inf",
        "9" * 30,
        "3x3",
        "1,2",
        "1,2,3",
        "²",
        "٣",
    ),
    *(
        "5ms",
        "0.001ms",
        "2s",
        "16kHz",
        "true",
        "~",
        "''",
        "",
        "[]",
        "{}",
        "[1, 2]",
        "[[1, 0], 2]",
        "[[]]",
        "{a: 1}",
        "é",
        "*",
    ),
    *(
        "same",
        "causal",
        "reflect",
        "circular",
        "linear",
        "input",
        "time",
        "[time]",
        "stem",
        "!!binary x",
        "&a",
        "*a",
        '"\\0"',
        '"\\ud800"',
    ),
]
MODELS = (*TYPES.values(), *BLOCKS.values(), schema.Header, schema.Checks)
KEYS = sorted({"type", "from", "<<", *(key for model in MODELS for key in model.model_fields)})
LENGTHS = ["--target", "--object", "--rate", "--layer"]
COMMANDS = {
    "analyze": [*LENGTHS, "--depth", "--shape", "--arg"],
    "check": ["--target", "--rate", "--max-rf", "--max-lookahead", "--chunk", "--ignore", "--config"],
    "show": LENGTHS[1:],
    "tile": ["--tile", "--rate", "--layer"],
    "locate": ["--input", "--output", "--size"],
    "export": ["--rate"],
    "compare": ["--layer"],
    "design": [
        "--target",
        "--object",
        "--rate",
        "--kernels",
        "--strides",
        "--max-jump",
        "--plain",
        "--max-layers",
        "--residual",
    ],
}


def mangled(rng):
    text = re.sub("#.*\n", "", rng.choice(SPECS))
    for _ in range(rng.randint(1, 3)):
        entry = f"{{type: {rng.choice(list(TYPES))}" + f", {rng.choice(KEYS)}: {rng.choice(VALUES)}" * rng.randint(0, 1)
        pattern, replacement = rng.choice(
            [
                *[(r"\b\d+\b|same|causal", rng.choice(VALUES[:7])), (r"(?<=\n)(?=  - )|\Z", f"  - {entry}}}\n")] * 3,
                (r"(?<=: )[\w.]+|\[[^][]*\]", rng.choice(VALUES)),
                (r"\w+(?=:)", rng.choice(KEYS)),
                (r"\{", f"{{{rng.choice(KEYS)}: {rng.choice(VALUES)}, "),
                (r".*\n", ""),
                (r"(?s).", rng.choice("[]{}:,-\t\n&*!|\"'")),
            ]
        )
        if spot := rng.choice([*re.finditer(pattern, text)] or [None]):
            text = text[: spot.start()] + replacement + text[spot.end() :]
    return text


def assert_no_crash(args, spec):
    ran = run(*args, stdin=spec.encode())
    assert ran.status in (0, 1, 2)
    assert "Traceback" not in ran.err, (args, spec, ran.err)
    assert ran.status < 2 or ran.err


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mangled_spec(seed):
    spec = mangled(random.Random(seed))
    for args in (
        ["analyze", "--object", 9, "--format", ("text", "json", "csv", "markdown")[seed % 4]],
        ["check", "--target", 500, "--max-rf", 9, *(["--diff"], ["--format", "sarif"])[seed % 2]],
        [("show", "tile", "export")[seed % 3]],
        ["locate", ("--input", "--output")[seed % 2], 1],
    ):
        assert_no_crash([*args, "-"], spec)


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_options(seed):
    rng = random.Random(seed)
    command = rng.choice(list(COMMANDS))
    targets = {"design": ["--target", 40], "compare": ["-", CONFIGS / "eeg.yaml"]}.get(command, ["-"])
    options = [
        part
        for _ in range(rng.randint(1, 3))
        for part in (rng.choice(COMMANDS[command]), rng.choice(VALUES[:24] + VALUES))
    ]
    assert_no_crash([command, *targets, *options], rng.choice(SPECS))
