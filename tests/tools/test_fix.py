import json
import os
import stat

import pytest
from helpers import CONFIGS, run

SPEC = """\
# Café: a comment that stays.
layers:
  - {kernel: 3,   p: SAME}   # and so does this one
  - kernel: 5
    padding: "2"
    padding_mode: reflect
  - repeat: 3
    layers: [{kernel: 3, dilation: 2, padding: &even same}]
  - {kernel: 2, padding: *even}
  - kernel: 3
    padding:
    - 1
    - 1
    # last words
    name: last
"""
FIXED = (
    SPEC.replace("SAME", "causal")
    .replace('"2"', "causal")
    .replace("reflect", "zeros")
    .replace("&even same", "&even causal")
    .replace("- 1\n    - 1", "  causal")
)


@pytest.mark.parametrize(
    "saved",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
)
def test_only_the_values_change(project, saved):
    path = project("net.yaml", saved(SPEC))
    path.chmod(0o640)
    assert run("check", "net.yaml", "--fix").status == 0
    assert path.read_bytes() == saved(FIXED)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert os.listdir() == ["net.yaml"]


def test_the_centered_detector_becomes_the_causal_one(project):
    path = project("net.yaml", (CONFIGS / "detector_centered.yaml").read_text())
    assert run("check", "net.yaml", "--fix").status == 0
    assert path.read_text().split("layers:")[1] == (CONFIGS / "detector.yaml").read_text().split("layers:")[1]


def test_diff_shows_a_patch_and_writes_nothing(project):
    path = project("net.yaml", "- {kernel: 3, padding: 1}\n")
    ran = run("check", "net.yaml", "--diff")
    assert ran.status == 1
    assert (
        ran.out
        == "--- net.yaml\n+++ net.yaml\n@@ -1 +1 @@\n-- {kernel: 3, padding: 1}\n+- {kernel: 3, padding: causal}\n"
    )
    assert path.read_text() == "- {kernel: 3, padding: 1}\n"


def test_a_value_that_an_innocent_layer_shares_is_left(project):
    path = project("net.yaml", "- &c {kernel: 3, padding: 1}\n- {<<: *c}\n- {type: crop, amount: [0, 1]}\n")
    before = path.read_text()
    ran = run("check", "net.yaml", "--fix")
    assert (ran.status, path.read_text()) == (1, before)
    assert "1 error cannot be fixed" in ran.err


def test_padding_within_the_budget_is_left(project):
    path = project("net.yaml", "- {kernel: 3, padding: 1}")
    assert run("check", "net.yaml", "--fix", "--max-lookahead", 1).status == 0
    assert path.read_text() == "- {kernel: 3, padding: 1}"


def test_a_link_stays_a_link(project):
    path = project("real/net.yaml", "- {kernel: 3, padding: 1}")
    os.symlink(path, "link.yaml")
    assert run("check", "link.yaml", "--fix").status == 0
    assert os.path.islink("link.yaml")
    assert "causal" in path.read_text()


def test_a_failed_write_loses_nothing(project, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path = project("net.yaml", "- {kernel: 3, padding: 1}")
    monkeypatch.setattr(os, "replace", full)
    ran = run("check", "net.yaml", "--fix")
    assert (ran.status, path.read_text(), os.listdir()) == (2, "- {kernel: 3, padding: 1}", ["net.yaml"])
    assert "No space left" in ran.err


def test_a_leak_that_a_larger_one_hid_is_fixed_too(project):
    project(
        "net.yaml", "- {name: first, kernel: 3, padding: causal, padding_mode: reflect}\n- {kernel: 9, padding: same}"
    )
    assert "uncover a smaller leak at first" in run("check", "net.yaml").words
    assert run("check", "net.yaml", "--fix").status == 0


@pytest.mark.parametrize("form", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_json_stays_json(project, form):
    def spec(first, second):
        layers = [{"kernel": 3, "padding": first}, {"kernel": [3, 5], "padding": second}]
        return {"axes": ["sensor", "time"], "layers": layers}

    path = project("net.json", json.dumps(spec([0, 1], "same"), **form))
    assert run("check", "net.json", "--fix").status == 0
    assert json.loads(path.read_text()) == spec("causal", [1, "causal"])
