"""A layer's name reaches each output as text: neither a terminal nor GitHub's runner acts on it."""

import csv
import io
import json
import re

import pytest
import yaml
from helpers import run

NAMES = ["::error::boom", "a\rb\x1b[2J\u202ec", "a\n::error::boom", "w" * 76 + " ::error::boom ##[error]boom"]
COMMANDS = [
    *("analyze", "analyze --format csv", "analyze --format markdown", "analyze --layer none", "check"),
    *("check --format github", "show", "stream", "tile --tile 32", "compare net.json"),
]


def write_spec(project, name):
    project("net.json", json.dumps({"name": name, "layers": [{"name": name, "kernel": 5, "padding": "same"}]}))


def acted_on(output):
    lines = (line for line in output.split("\n") if not re.match(r"::\w+ file=net.json,line=1,title=rfcli", line))
    commands = [line for line in lines if line.lstrip().startswith("::")]
    return commands + re.findall(r"[\x00-\x09\x0b-\x1f\u202e]|##\[", output)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_acts_on_a_name(project, command, name):
    write_spec(project, name)
    ran = run(*command.split(), "net.json")
    assert ("boom" in ran.out + ran.err or "2J" in ran.out + ran.err) and acted_on(ran.out + ran.err) == []


def test_a_line_break_in_a_name_makes_no_row_of_csv(project):
    write_spec(project, "a\rb\nc")
    (row,) = csv.DictReader(io.StringIO(run("analyze", "net.json", "--format", "csv").out, newline=None))
    assert row["layer"] == r"a\rb\nc"


@pytest.mark.parametrize("name", ["a\rb\x1b[2Jc", "a\n::error::boom"])
def test_an_exported_spec_keeps_a_name_on_its_line(project, name):
    write_spec(project, name)
    project(
        "model.py", f"import torch\nnet = torch.nn.Sequential()\nnet.add_module({name!r}, torch.nn.Conv1d(1, 1, 5))"
    )
    spec = run("export", "model.py:net", "--shape", "1,1,32").out
    assert (acted_on(spec), yaml.safe_load(spec)["layers"][0]["name"]) == ([], name)
