"""--from on specs, on the command line, in the config and in the cache."""

from pathlib import Path

import pytest
from helpers import errors, run

SPEECH = """rate: 16kHz
layers:
  - {name: down, kernel: 160, stride: 160}
  - {name: encoder, kernel: 9, padding: same}
  - {name: block, residual: [{name: inner, kernel: 3, padding: causal}, {name: outer, kernel: 3, padding: causal}]}
  - {name: last, kernel: 3, dilation: 2, padding: causal}
"""


@pytest.fixture(autouse=True)
def speech(project):
    project("speech.yaml", SPEECH)


def test_a_spec_from_a_layer_is_the_spec_without_what_is_before_it(project):
    project("rest.yaml", "rate: 16kHz/160\nlayers:\n" + "".join(SPEECH.splitlines(True)[4:]))
    part = run("check", "speech.yaml", "--from", "encoder", "--target", "90ms", "--format", "json").json
    rest = run("check", "rest.yaml", "--target", "90ms", "--format", "json").json
    assert part["summary"] == rest["summary"] and part["summary"]["rf"] == [1 + 2 + 2 + 4] and part["passed"]
    assert (part["frame_hop"], part["measured_from"]["jump"], rest["measured_from"]) == (160, [160], None)


def test_a_skip_connection_is_named_by_every_command():
    report = run("check", "speech.yaml", "--from", "inner", "--format", "json").json
    assert errors(report) == [("bypass", "encoder")]
    for command in (["analyze"], ["show"], ["locate", "--output", "9"]):
        ran = run(command[0], "speech.yaml", "--from", "inner", *command[1:])
        assert ran.status == 0 and "encoder reaches" in ran.words
    assert run("check", "speech.yaml", "--from", "inner", "--layer", "outer").status == 0


def test_show_and_locate():
    found = run("locate", "speech.yaml", "--from", "block", "--output", "9", "--format", "json").json
    assert found["axes"][0]["runs"] == [[5, 5], [7, 7], [9, 9]] and found["axes"][0]["ms"] == [50, 90]
    moved = run("locate", "speech.yaml", "--from", "block", "--input", "90ms", "--format", "json").json
    assert moved["axes"][0]["runs"] == [[9, 9], [11, 11], [13, 13]]
    shown = run("show", "speech.yaml", "--from", "block", "--format", "json").json
    assert (shown["window"], shown["read"], shown["measured_from"]["layer"]) == ([5], 3, "block")


def test_the_key_in_a_spec_and_in_the_config(project):
    project("keyed.yaml", SPEECH + "check: {from: encoder}\n")
    assert run("check", "speech.yaml").status == 1 and run("check", "keyed.yaml").status == 0
    assert run("check", "keyed.yaml", "--from", "down").status == 1
    assert run("check", "keyed.yaml", "--from", "input").status == 1
    project("pyproject.toml", '[[tool.rfcli.targets]]\nmodel = "speech.yaml"\nfrom = "encoder"\n')
    assert run("check").status == 0
    assert run("export", "speech.yaml", "-o", "whole.py").status == 0 and "160" in Path("whole.py").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--from", "encodr"], "no layer 'encodr'"),
        (["--from", "last"], "no output comes after"),
        (["--from", "block", "--layer", "down"], "does not come after"),
        (["--from", "encoder", "--fix"], "cannot be combined with --fix"),
        (["--from", "encoder", "--horizon", "2"], "cannot be combined with --horizon"),
        (["--from", "encoder", "--against", "speech.yaml"], "cannot be combined with --against"),
    ],
)
def test_bad_requests(options, message):
    ran = run("check", "speech.yaml", *options)
    assert ran.status == 2 and message in " ".join(ran.err.split())


def test_the_cache_keeps_the_starts_apart():
    pytest.importorskip("torchvision")

    def rf(*options):
        return run("analyze", "alexnet", *options, "--format", "json").json["summary"]["rf"][0]

    # From features.5 on, AlexNet has three 3×3 convolutions and a 3×3 pool.
    for _ in range(2):
        assert [rf(), rf("--from", "features.5"), rf("--from", "features.7")] == [195, 9, 7]


@pytest.mark.parametrize("command", ["tile", "stream", "verify", "erf", "plot -o field.png", "stream -o step.onnx"])
def test_a_command_that_takes_the_whole_model_says_so(project, command):
    if "onnx" in command:
        pytest.importorskip("onnxruntime")
    project("net.py", "from torch import nn\nNet = lambda: nn.Sequential(nn.Conv1d(1, 2, 2, 2), nn.Conv1d(2, 2, 1))\n")
    project("pyproject.toml", '[[tool.rfcli.targets]]\nmodel = "net.py:Net"\nshape = [1, 1, 32]\nfrom = "0"\n')
    ran = run(*command.split(), "net.py:Net")
    assert ran.status == 0 and f"{ran.words} {ran.err}".count("`from` does not apply here") == 1
    assert "does not apply" not in run("analyze", "net.py:Net").words


def test_compare_names_the_start_and_sees_a_new_bypass(project):
    entries = "[{name: inner, kernel: 3, padding: causal}, {kernel: 3, padding: causal}]"
    project("plain.yaml", f"check: {{from: inner}}\nlayers: {entries}\n")
    project("skip.yaml", f"check: {{from: inner}}\nlayers: [{{residual: {entries}}}]\n")
    project("saved.json", run("analyze", "plain.yaml", "--format", "json").out)
    assert run("compare", "saved.json", "plain.yaml", "--fail-on-change").status == 0
    ran = run("compare", "saved.json", "skip.yaml", "--fail-on-change")
    assert ran.status == 1 and "measured from inner inner" in ran.words and "bypassed from - input" in ran.words


def test_a_spec_without_a_size_is_exported_as_a_spec():
    assert run("export", "speech.yaml", "-o", "flat.yaml").status == 0
    whole, flat = (run("analyze", file, "--format", "json").json["summary"] for file in ("speech.yaml", "flat.yaml"))
    assert whole["rf"] == flat["rf"] == [160 * (9 + 2 + 2 + 4)]
