import re

import pytest
from helpers import run

MODEL = """
    import torch.nn.functional as F
    from torch import nn


    class Net(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.first = nn.Conv1d(2, width, 5)
            self.second = nn.Conv1d(width, 1, 5, dilation=4)

        def forward(self, x):
            x = self.first(F.pad(x, (4, 0)))
            return self.second(F.pad(x, (16, 0)))
"""
CONFIG = """
    [project]
    name = "demo"

    [[tool.rfcli.targets]]
    model = "src/model.py:Net"
    args = { width = 8 }
    shape = [1, 2, 100]
    rate = "1kHz"
    target = "20ms"
"""


@pytest.fixture
def team(project):
    project("src/model.py", MODEL)
    project("pyproject.toml", CONFIG)
    return project


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("F.pad(x, (16, 0))", "F.pad(x, (8, 8))", 13),
        ("nn.Conv1d(2, width, 5)", 'nn.Conv1d(2, width, 5, padding="same")', 8),
    ],
)
def test_a_bare_check_passes_until_a_layer_is_centered(team, old, new, line):
    assert run("check").status == 0
    team("src/model.py", MODEL.replace(old, new))
    text, github, sarif = (run("check", "--format", form) for form in ("text", "github", "sarif"))
    assert (text.status, github.status, sarif.status) == (1, 1, 1)
    assert f"src/model.py:{line}: error[future-padding]" in text.out
    assert github.out.startswith(f"::error file=src/model.py,line={line},title=rfcli (future-padding)::")
    (result,) = sarif.json["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/model.py"},
        "region": {"startLine": line},
    }
    assert (
        sarif.json["runs"][0]["tool"]["driver"]["rules"][result["ruleIndex"]]["id"]
        == result["ruleId"]
        == "future-padding"
    )


def test_flags_override_the_config(team):
    assert run("check", "--target", "22ms").status == 1


def test_the_config_is_found_from_a_subfolder_and_serves_other_commands(team, monkeypatch):
    monkeypatch.chdir("src")
    assert run("check").status == 0
    report = run("analyze", "model.py:Net", "--format", "json").json
    assert (report["input"], report["rate"], report["params"]) == ([2, 100], 1000, 8 * 11 + 41)


def test_flags_beat_the_config_which_beats_the_spec(project):
    project("a.yaml", "check: {target: 9, max-rf: 50}\nlayers: [[5]]")
    assert run("check", "a.yaml").status == 1
    project("pyproject.toml", '[tool.rfcli]\ntargets = [{model = "a.yaml", target = 5}]')
    assert run("check", "--format", "json").json["checks"].items() >= {"target": 5, "max_rf": 50}.items()
    assert run("check", "--target", 6).status == 1


def test_a_pattern_names_many_specs(project):
    for name in "ab":
        project(f"specs/{name}.yaml", "- [3]")
    project("pyproject.toml", '[tool.rfcli]\ntargets = ["specs/*.yaml"]')
    assert run("check").out == "PASS a: causal; latency 3 samples\nPASS b: causal; latency 3 samples\n"


def test_an_unused_ignore_is_reported_at_its_line(team):
    team("pyproject.toml", CONFIG + '    ignore = { holes = ["second"] }\n')
    assert run("check").out.startswith("pyproject.toml:10: warning[unused-ignore]")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[project]", "nothing to check"),
        ("[tool.rfcli]\ntargets = []", "nothing to check"),
        ('[tool.rfcli]\ntargets = ["none/*.yaml"]', "none/*.yaml: no such file"),
        ('[tool.rfcli]\ntargets = [{model = "a.yaml", causal = false}]', "nothing was checked"),
        (
            '[tool.rfcli]\ntarget = ["a.yaml"]',
            "pyproject.toml:2: unknown key 'target' in [tool.rfcli]. Did you mean 'targets'?",
        ),
        (
            '[[tool.rfcli.targets]]\nmodel = "a.yaml"\nmax-lookahaed = 3',
            "pyproject.toml:3: unknown key 'max-lookahaed'",
        ),
        (
            '[[tool.rfcli.targets]]\nmodel = "a.yaml"\n\n[[tool.rfcli.targets]]\nmodel = "a.yaml"\nrate = -1',
            "pyproject.toml:6: `rate`",
        ),
        (
            '[[tool.rfcli.targets]]\nmodel = "a.yaml"\nignore = {hole = "x"}',
            "pyproject.toml:3: there is no rule 'hole'",
        ),
        ('[[tool.rfcli.targets]]\nmodel = "a.py:Net"\nshape = [1, 0]', "pyproject.toml:2: a shape"),
        ("[[tool.rfcli.targets]]\ntarget = 3", "needs `model`"),
        ("[tool.rfcli]\ntargets = 3 4", "pyproject.toml:2: broken TOML"),
    ],
)
def test_a_config_that_checks_nothing_or_is_wrong_does_not_pass(project, config, message):
    project("a.yaml", "- [3]")
    project("pyproject.toml", config)
    ran = run("check")
    assert ran.status == 2
    assert message in ran.err


def test_a_broken_target_shows_in_annotations_and_sarif(project):
    project("a.yaml", "- [3]\n- {kernel: 0}")
    assert run("check", "a.yaml", "--format", "github").out.startswith("::error file=a.yaml,line=2,")
    (invocation,) = run("check", "a.yaml", "--format", "sarif").json["runs"][0]["invocations"]
    assert not invocation["executionSuccessful"]
    assert "`kernel`" in invocation["toolExecutionNotifications"][0]["message"]["text"]


# A target by its name

NAMED = """
    [tool.rfcli]
    targets = [
        { model = "src/model.py:Net", name = "narrow", shape = [1, 2, 100] },
        { model = "src/model.py:Net", name = "too-short", shape = [1, 2, 100], target = 50 },
        { model = "specs/*.yaml", name = "specs.v2" },
    ]
"""


@pytest.fixture
def named(team):
    team("pyproject.toml", NAMED)
    team("specs/a.yaml", "[{kernel: 5, padding: causal}]")
    team("specs/b.yaml", "[{kernel: 5, padding: same}]")
    return team


def test_a_name_runs_its_own_entries_and_no_others(named, monkeypatch):
    monkeypatch.chdir("src")
    assert [run("check", name).status for name in ("narrow", "too-short", "model.py:Net")] == [0, 1, 1]
    assert run("check", "too-short", "--target", "21").status == 0
    assert re.findall("^(PASS|FAIL) specs.v2", run("check", "specs.v2").out, re.MULTILINE) == ["PASS", "FAIL"]
    assert run("check", "narrow", "specs.v2", "--shape", "1,2,64").status == 1


@pytest.mark.parametrize("command", ["analyze", "show", "stream", "export", "verify", "compare too-short"])
def test_the_other_commands_take_a_name(named, command):
    ran = run(*command.split(), "narrow")
    assert (ran.status, "narrow" in ran.out or command == "verify") == (0, True), ran.err


@pytest.mark.parametrize(
    ("name", "other"),
    [("resnet18", "a torchvision model"), ("specs/b.yaml", "a file"), ("timm:vgg11", "a way to name")],
)
def test_a_name_that_means_something_else_too_is_refused(named, name, other):
    named("pyproject.toml", f'[tool.rfcli]\ntargets = [{{model = "specs/a.yaml", name = "{name}"}}]')
    for _ in ("torchvision's names are looked up", "they are cached"):
        ran = run("check", name)
        assert (ran.status, other in ran.err, "specs/a.yaml" in ran.err) == (2, True, True)
    assert (run("check").status, run("check", "specs/a.yaml").status) == (0, 0)


def test_a_name_may_repeat_its_own_model(named):
    named("pyproject.toml", '[tool.rfcli]\ntargets = [{model = "specs/a.yaml", name = "specs/a.yaml", target = 9}]')
    assert run("check", "specs/a.yaml").status == 1


def test_a_misspelt_name_gets_the_right_one(named):
    assert "Did you mean 'narrow'?" in run("check", "narow").err


def test_a_command_for_one_model_does_not_pick_among_several(named):
    assert "names several models" in run("show", "specs.v2").err


def test_a_command_that_runs_a_model_looks_behind_the_name(named):
    named("pyproject.toml", NAMED.replace("narrow", "narrow.v2").replace("*", "a").replace("specs.v2", "spec"))
    assert (run("verify", "narrow.v2").status, "makes one of a spec" in run("verify", "spec").err) == (0, True)
