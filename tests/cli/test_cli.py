import csv
import io
import subprocess
import sys

import pytest
from helpers import CONFIGS, run

import rfcli

DETECTOR, RESNET = CONFIGS / "detector_centered.yaml", CONFIGS / "resnet50.yaml"


def rows(text):
    table = text.split("─\n")[1].split("\n\n")[0]
    return [line.lstrip("! ").split() for line in table.splitlines() if line[-1] != "."]


def test_the_table_has_the_numbers_and_marks_the_offenders():
    ran = run("analyze", DETECTOR)
    assert ran.status == 0
    assert " ".join(rows(ran.out)[-1]) == "block5 5 1 16 !32 32×1000 379 379 ██████████ 2 2 189 189"
    assert sum(cell.startswith("!") for row in rows(ran.out) for cell in row[1:]) == 7
    assert "189 samples (189 ms): not causal" in ran.words


@pytest.mark.parametrize(
    "target", [*sorted(CONFIGS.glob("*.yaml")), "resnet50"], ids=lambda target: str(target).split("/")[-1]
)
def test_fits_80_columns(target, monkeypatch):
    monkeypatch.chdir(CONFIGS)
    assert max(map(len, run("analyze", getattr(target, "name", target)).out.splitlines())) <= 80


def test_no_number_is_cut_however_wide_the_table():
    spec = f"- {{name: {'long' * 20}, kernel: 3, dilation: 123456789012, padding: same}}"
    assert "246913578025" in rows(run("analyze", "-", stdin=spec.encode()).out)[0]


def test_which_rows_show():
    def names(*options):
        return [row[0] for row in rows(run("analyze", "resnet18", *options).out) if row[0] != "┄┄"]

    assert "bn1" not in names()
    assert {"bn1", "relu", "layer1.0.add"} <= set(names("--all"))
    assert names("--depth", 1)[:7] == ["conv1", "bn1", "maxpool", "layer1", "layer2", "layer3", "layer4"]


def test_layer_picks_a_layer_or_a_module():
    assert run("analyze", "resnet50", "--layer", "layer1", "--format", "json").json["summary"]["rf"] == [35, 35]
    assert run("analyze", RESNET, "--layer", "stem", "--format", "json").json["summary"]["rf"] == [7, 7]


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["analyze", "resnet5O"], "'resnet50'"),
        (["analyze", DETECTOR, "--layer", "blok3"], "'block3'"),
        (["analyze", CONFIGS / "detecter.yaml"], "detector.yaml"),
        (["check", CONFIGS / "tcn.yaml", "--target", "300ms"], "needs a sample rate"),
        (["check", DETECTOR, "--target", "long"], "such as 300 or 300ms"),
        (["check", DETECTOR, "--shape", "1,3,9"], "is for PyTorch models"),
        (["verify", DETECTOR], "rfcli export"),
    ],
)
def test_a_slip_gets_a_hint(args, hint):
    ran = run(*args)
    assert (ran.status, ran.out) == (2, "")
    assert hint in ran.err


def test_list():
    assert {"resnet50", "fcn_resnet50", "r3d_18"} <= set(run("list").out.split())
    assert run("list", "alex").out == "alexnet\n"


def test_json_has_the_fixed_keys():
    report = run("analyze", CONFIGS / "detector.yaml", "--format", "json").json
    field = {"rf": [7], "jump": [1], "offset": [-6], "holes": [0], "reach": ["local"], "lookahead": 0}
    stem = field | {"name": "stem", "type": "conv", "shape": [32, 2000], "params": 704, "macs": 1344000}
    assert report["layers"][0].items() >= stem.items()
    assert (report["schema"], report["name"], report["axes"], report["findings"]) == (1, "detector", ["time"], [])


def test_csv_has_a_line_per_layer_and_axis():
    lines = list(csv.DictReader(io.StringIO(run("analyze", CONFIGS / "eeg.yaml", "--format", "csv").out)))
    assert [(line["axis"], line["rf"], line["rf_ms"]) for line in lines[-2:]] == [
        ("sensor", "7", ""),
        ("time", "127", "508.0"),
    ]


def test_a_spec_never_imports_torch():
    code = "import rfcli, sys; rfcli.check(sys.argv[1]).to_dict(); assert not {'torch', 'numpy'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code, DETECTOR]).returncode == 0


def test_the_api_gives_what_the_command_line_prints():
    report = rfcli.check(DETECTOR, target="300ms")
    assert report.to_dict() == run("check", DETECTOR, "--target", "300ms", "--format", "json").json
    assert (report.rf, report.jump, report.holes, report.reach, report.lookahead) == (
        (379,),
        (2,),
        (0,),
        ("local",),
        189,
    )
    assert " ".join(str(report).split()) == run("check", DETECTOR, "--target", "300ms").words
    assert "| **block5** (!) |" in rfcli.analyze(DETECTOR)._repr_markdown_()


def test_assert_causal_has_the_findings_as_its_message():
    from torch import nn

    rfcli.assert_causal(nn.Sequential(nn.Conv1d(1, 1, 3)), (1, 1, 32))
    with pytest.raises(AssertionError, match=r"future-padding\]\n  0 reads 1 sample ahead"):
        rfcli.assert_causal(nn.Sequential(nn.Conv1d(1, 1, 3, padding=1)), (1, 1, 32))
    with pytest.raises(rfcli.RfcliError, match="needs a time axis"):
        rfcli.assert_causal(nn.Conv2d(1, 1, 3), (1, 1, 8, 8))
