import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import CONFIGS, run
from PIL import Image

from rfcli.project.jobs import Job
from rfcli.tools.plot.fan import fan_of
from rfcli.tools.plot.field import structure_figure
from rfcli.tools.plot.growth import growth_figure

EXAMPLES = ["resnet50", "detector", "detector_centered", "gridding", "aspp", "eeg"]


def analysis(name):
    return Job(CONFIGS / f"{name}.yaml").analysis()


def shown(spec):
    return dict(
        re.findall(r"^ *(taps|holes|) ([─^>░▒▓█· ]+)$", run("show", "-", stdin=spec.encode()).out, re.MULTILINE)
    )


def test_show_draws_holes_now_and_the_future():
    rows = shown("- {kernel: 3, dilation: 2, padding: [2, 2]}")
    assert rows["taps"][::4] == "█·█·█"
    assert rows[""].strip() == "─" * 11 + "^" + ">" * 8


def test_scaling_down_does_not_hide_holes():
    rows = shown("- {kernel: 500, dilation: 2}")
    assert set(rows["taps"]) == {"█"}
    assert rows["holes"].count("·") >= len(rows["taps"]) - 1
    assert "holes" not in shown("- {kernel: 999}")


@pytest.mark.parametrize("name", EXAMPLES)
def test_show_fits_the_terminal(name):
    assert max(map(len, run("show", CONFIGS / f"{name}.yaml").out.splitlines())) <= 80


def test_growth_draws_the_fields_and_the_jumps():
    above, below = growth_figure([analysis("detector")], {"target": 300}).axes[:2]
    assert list(above.lines[0].get_ydata()) == [1, 7, 11, 27, 59, 123, 251, 379]
    assert list(above.lines[1].get_ydata()) == [300, 300]
    assert list(below.lines[0].get_ydata()) == [1, 1, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("name", "taps"), [("gridding", range(-6, 7, 2)), ("aspp", range(-24, 25, 6)), ("detector", range(-378, 1))]
)
def test_the_fan_ends_on_the_taps(name, taps):
    assert {position for _, (layer, position) in fan_of(analysis(name)).links if layer == 0} == set(taps)


def test_the_field_lies_where_its_output_does():
    axes = structure_figure(analysis("resnet50"), [3, 5], Image.new("RGB", (50, 40))).axes[0]
    photo, influence = axes.images
    assert tuple(photo.get_extent()) == (-0.5, 223.5, 223.5, -0.5)
    assert tuple(influence.get_extent()) == (160 - 213.5, 160 + 213.5, 96 + 213.5, 96 - 213.5)


@pytest.mark.parametrize(
    ("kind", "ending", "start"), [("growth", "pdf", b"%PDF"), ("taps", "svg", b"<?xml"), ("field", "png", b"\x89PNG")]
)
@pytest.mark.parametrize("name", ["detector_centered", "aspp", "eeg"])
def test_plot_writes_the_file(name, kind, ending, start, tmp_path):
    assert run("plot", CONFIGS / f"{name}.yaml", "--kind", kind, "-o", tmp_path / f"out.{ending}").status == 0
    assert (tmp_path / f"out.{ending}").read_bytes().startswith(start)


def test_a_name_is_no_formula(tmp_path):
    assert run("plot", "-", "-o", tmp_path / "out.png", stdin=rb"{name: '_$\oops$', layers: [[3]]}").status == 0


def test_the_users_image_is_never_overwritten(tmp_path):
    Image.fromarray(np.zeros((8, 8), np.uint8)).save(photo := tmp_path / "photo.png")
    before = photo.read_bytes()
    assert run("plot", CONFIGS / "aspp.yaml", "--image", photo, "-o", photo).status == 2
    assert photo.read_bytes() == before


def test_one_line_marks_a_duration_only_at_one_rate(project):
    project("slow.yaml", "{rate: 1000, layers: [[3]]}")
    project("fast.yaml", "{rate: 16000, layers: [[3]]}")
    assert run("plot", "slow.yaml", "fast.yaml", "--target", "300ms", "-o", "growth.png").status == 2
    assert run("plot", "slow.yaml", "fast.yaml", "--target", "300", "-o", "growth.png").status == 0


@pytest.mark.parametrize("ending", ["png", "svg", "pdf"])
def test_only_a_picture_as_rfcli_drew_it_is_replaced(ending, tmp_path):
    file = tmp_path / f"out.{ending}"
    plot = ("plot", CONFIGS / "tcn.yaml", "-o", file)
    assert [run(*plot).status, run(*plot, "--kind", "taps").status] == [0, 0]
    drawn = file.read_bytes()
    for content in (b"", b"notes", drawn[:100] + b"an edit" + drawn[100:]):
        file.write_bytes(content)
        ran = run(*plot)
        assert (ran.status, "--force" in ran.err, file.read_bytes()) == (2, True, content)
    assert run(*plot, "--force").status == 0
    if ending == "png":
        Image.open(file).verify()
    elif ending == "svg":
        assert ElementTree.parse(file).getroot().tag.endswith("svg")


def test_erf_keeps_other_files_too(project):
    project("net.py", "import torch\nnet = torch.nn.Conv1d(1, 1, 3)")
    erf = ("erf", "net.py:net", "--samples", 1, "-o")
    for name in ("photo.png", "data.npy"):
        file = project(name, "mine")
        assert (run(*erf, name).status, file.read_text()) == (2, "mine")
        assert run(*erf, name, "--force").status == 0
    assert [run(*erf, name).status for name in ("photo.png", "data.npy")] == [0, 2]
