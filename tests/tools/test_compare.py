import json

import pytest
from helpers import CONFIGS, ROOT, run


def test_two_3x3_layers_against_one_5x5(project):
    project("two.yaml", "[[3x3], [3x3]]")
    project("one.yaml", "[[5x5]]")
    sides = run("compare", "two.yaml", "one.yaml", "--format", "json").json["targets"]
    assert [(side["rf"], side["kernel_weights"]) for side in sides] == [([5, 5], 18), ([5, 5], 25)]


def test_the_two_resnet_layouts_part_at_the_first_strided_block():
    ran = run("compare", CONFIGS / "resnet50.yaml", CONFIGS / "resnet50_stride_on_1x1.yaml")
    assert ran.status == 0
    assert "RF 427 483 *" in ran.words
    assert "A entry2.conv1: kernel 1, RF 35, jump 4 B entry2.conv1: kernel 1, RF 35, jump 8" in ran.words


def test_a_rolled_up_report_makes_no_claim_about_layers(project):
    project("rolled.json", run("analyze", CONFIGS / "resnet50.yaml", "--depth", "1", "--format", "json").words)
    ran = run("compare", "rolled.json", CONFIGS / "resnet50_stride_on_1x1.yaml", "--fail-on-change")
    assert ran.status == 1
    assert "The layers of A were not compared" in ran.words
    assert "are the same" not in ran.words


def test_a_spec_and_its_model_do_not_differ():
    assert run("compare", CONFIGS / "resnet50.yaml", "resnet50", "--fail-on-change").status == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("old", "new", "status"), [("stem", "first", 0), ("dilation: 8", "dilation: 7", 1), ("32", "33", 1)]
)
def test_a_saved_report_catches_drift(project, encoding, old, new, status):
    text = (CONFIGS / "detector.yaml").read_text()
    project("net.yaml", text)
    project("base.json", run("analyze", "net.yaml", "--format", "json").out.encode(encoding))
    project("net.yaml", text.replace(old, new))
    assert run("compare", "base.json", "net.yaml", "--fail-on-change").status == status


def test_an_unknown_field_cannot_pass_for_unchanged(project):
    project(
        "net.py",
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return x * x.sum().item()",
    )
    assert run("compare", "net.py:Net", "net.py:Net", "--shape", "1,1,9", "--fail-on-change").status == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "not a whole report"),
        (lambda text: json.dumps(json.loads(text) | {"schema": 2}), "newer rfcli"),
    ],
)
def test_a_report_that_cannot_be_read(project, spoil, message):
    project("base.json", spoil(run("analyze", CONFIGS / "tcn.yaml", "--format", "json").out))
    ran = run("compare", "base.json", CONFIGS / "tcn.yaml")
    assert ran.status == 2
    assert message in ran.err


def test_what_release_0_1_stored_still_opens():
    stored = ROOT / "tests/stored"
    assert run("compare", stored / "report_schema_1.json", stored / "spec_0_1.yaml", "--fail-on-change").status == 0
    assert run("check", "--config", stored / "config_0_1.toml").status == 0


@pytest.mark.slow
def test_what_release_0_3_stored_still_opens():
    assert run("check", "--config", ROOT / "tests/stored/config_0_3.toml").words.count("PASS") == 2
