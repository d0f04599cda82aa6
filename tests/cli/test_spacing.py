"""--spacing, and lengths in millimetres or for each axis."""

import csv
import io
import json
import re

import pytest
from torch import nn

import rfcli
from rfcli.report.rows import View
from rfcli.report.spreadsheet import to_csv
from rfcli.units import parse_extent, parse_spacing

VOLUME = {"axes": ["depth", "height", "width"], "layers": [{"kernel": [3, 5, 5]}, {"kernel": 3, "stride": 2}]}
"""Its field is 5×7×7 voxels, which at this spacing is 15×5.6×5.6 mm."""
SPACING = (3, 0.8, 0.8)
VIDEO = {"axes": ["time", "height", "width"], "layers": [{"kernel": [2, 5, 5]}]}


def test_json_and_csv_have_millimetres_for_each_axis():
    report = rfcli.analyze(VOLUME, spacing=SPACING)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["spacing"] == [3, 0.8, 0.8]
    assert (data["summary"]["mm"]["rf"], data["summary"]["mm"]["jump"]) == ([15, 5.6, 5.6], [6, 1.6, 1.6])
    lines = list(csv.DictReader(io.StringIO(to_csv([report], View()))))
    assert [line["rf_mm"] for line in lines[-3:]] == ["15.0", "5.6", "5.6"]
    assert rfcli.analyze(VOLUME).to_dict()["summary"]["mm"] is None


@pytest.mark.parametrize(
    ("asked", "passes"),
    [
        ({"target": "5.6mm"}, True),
        ({"target": "5.7mm"}, False),
        ({"target": "15,5.6,5.6mm"}, True),
        ({"target": "15.1,5.6,5.6mm"}, False),
        ({"target": [5, 7, 7]}, True),
        ({"target": [5, 7, 8]}, False),
        ({"max_rf": "1.5cm"}, True),
        ({"max_rf": "14.9mm"}, False),
        ({"max_rf": "5x7x7"}, True),
        ({"max_rf": "5px,5.5mm,7px"}, False),
    ],
)
def test_each_axis_is_judged_on_its_own(asked, passes):
    assert rfcli.check(VOLUME, spacing=SPACING, **asked).passed == passes


def test_a_finding_names_the_axis_in_voxels_and_millimetres():
    report = rfcli.check(nn.Conv3d(1, 1, 5), (1, 1, 16, 16, 16), spacing="3,0.8,0.8", target="8mm")
    assert "sees 5 voxels (4 mm) on height and width, short of the target of 10 voxels (8 mm)" in str(report.findings)
    assert report.to_dict()["checks"]["target_by_axis"] == [3, 10, 10]


def test_time_has_no_spacing():
    report = rfcli.check(VIDEO, spacing=2, target="10mm")
    assert report.passed and report.to_dict()["summary"]["mm"]["rf"] == [None, 10, 10]
    assert not rfcli.check(VIDEO, spacing=2, target="11mm")
    assert rfcli.check(VIDEO, spacing=2, rate=25, target="80ms,10mm,10mm")
    assert not rfcli.check(VIDEO, spacing=2, rate=25, target="81ms,10mm,10mm")


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (VOLUME, {"target": "20mm"}, "needs a spacing; give --spacing"),
        (VOLUME, {"spacing": "1,2"}, "one for each of depth, height and width"),
        (VOLUME, {"target": "1,2"}, "--target has 2 values"),
        (VOLUME, {"spacing": 0}, "expected millimetres above 0"),
        (VOLUME, {"spacing": SPACING, "object_size": "8mm"}, "comes to 3×10×10"),
        (VIDEO, {"spacing": 1, "target": "2,5,5mm"}, "no length in mm for the time axis"),
        (VIDEO, {"rate": 25, "target": "2,5ms,5"}, "no duration for the height axis"),
        ([{"kernel": 3}], {"spacing": 1}, "has only time"),
    ],
)
def test_bad_input_gets_one_message(spec, options, message):
    with pytest.raises(rfcli.RfcliError, match=message):
        rfcli.analyze(spec, **options)


@pytest.mark.parametrize("text", ["", "1,,2", "1,000", "-3mm", "3ms,x", "mm"])
def test_malformed_values_are_refused(text):
    for parse in (parse_extent, parse_spacing):
        with pytest.raises(ValueError, match="expected"):
            parse(text)


def test_the_config_takes_a_spacing(tmp_path, monkeypatch):
    from rfcli.project.config import find_config

    (tmp_path / "scan.yaml").write_text(json.dumps(VOLUME))
    entries = (
        f'[[tool.rfcli.targets]]\nmodel = "scan.yaml"\nspacing = [3, 0.8, 0.8]\ntarget = {target}\n'
        for target in ('"5.6mm"', '"6mm"', "[5, 7, 7]")
    )
    (tmp_path / "pyproject.toml").write_text("".join(entries))
    monkeypatch.chdir(tmp_path)
    assert [job.verdict(enforced=True).passed for job in find_config().jobs] == [True, False, True]


def test_a_comma_for_thousands_is_not_taken_for_two_axes():
    image = {"axes": ["height", "width"], "layers": [{"kernel": [64, 600]}]}
    for typed in ("1,500", "16,024px"):
        with pytest.raises(rfcli.RfcliError, match="may be either"):
            rfcli.check(image, target=typed)
    assert all(rfcli.check(image, target=typed).passed for typed in ("1x500", "64,128", [1, 500], (1, 500)))


@pytest.mark.parametrize("width", range(60, 100, 3))
def test_a_length_stays_on_one_line_with_its_millimetres(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    text = str(rfcli.analyze(VOLUME, spacing=SPACING))
    assert len(re.findall(r"\d voxels? \([\d.]+ mm\)", text)) == text.count("mm)") > 3
