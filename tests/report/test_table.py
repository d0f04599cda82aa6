"""What the table of `analyze` shows, and what it leaves out."""

import io
import re

import pytest
import torch
from helpers import CONFIGS, run, spec_network
from rich.text import Text
from torch import nn

import rfcli
from rfcli.project.jobs import Job
from rfcli.report.data import to_dict
from rfcli.report.rows import View
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_analysis

BLOCKS = """
import torch
from torch import nn

class Block(nn.Module):
    act = nn.SiLU()
    def __init__(self, stride=1):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, stride, 1), nn.BatchNorm2d(4), Block.act
    def forward(self, x):
        return self.act(self.norm(self.conv(x)))

class Levels(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.model = nn.ModuleList(nn.Sequential(Block(2), *(Block() for _ in range(depth - 1))) for _ in range(3))
        self.unused = nn.Linear(5, 7)
    def forward(self, x):
        return [x := stage(x) for stage in self.model]

class Turns(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms):
            x = norm(conv(x))
        for block in self.blocks:
            x = x + block(x)
        return x
"""
IMAGE = "--shape", "1,4,64,64"


def rows(ran):
    """The lines of the layer table, between its first rule and the legend or the summary."""
    body = ran.out.split("─\n", 1)[1].split("\n\n")[0]
    return [line for line in body.splitlines() if re.search(r"\d×\d|\d  +\d|^┄| - ", line)]


def names(ran):
    return [line.split()[0] for line in rows(ran) if not line.startswith("┄")]


def styled(target, columns=120):
    """The pieces of the report that have a colour."""
    screen = Screen(text := io.StringIO())
    screen.has_colour, screen.width = True, columns
    print_analysis(screen, Job(target).verdict(enforced=False), View(is_brief=True))
    shown = Text.from_ansi(text.getvalue())
    return [(shown.plain[span.start : span.end], span.style) for span in shown.spans if span.style.color]


def test_resnet50_marks_its_shortcuts_and_where_it_covers_the_image():
    ran = run("analyze", "resnet50")
    shortcuts = [line.split()[1] for line in rows(ran) if line.startswith("└")]
    assert shortcuts == [f"layer{stage}.0.downsample.0" for stage in (2, 3, 4)]
    widths = [int(found[1]) for line in rows(ran) if line[0] != "└" and (found := re.search(r"(\d+) +[█-▏]", line))]
    assert widths == sorted(widths)
    assert widths[-1] == 427
    # 11 + 3·8 + 8 + 3·16 + 16 + 4·32 is the first width past 224.
    assert re.search(r"as large as the input, 224 ┄+\nlayer3\.4\.conv2 .* 235 ", ran.out)
    assert not re.search("call_3|min RF|Offset", ran.out)
    assert all(word in run("analyze", "resnet50", "--all").out for word in ("call_3", "min RF", "Offset"))


def test_a_transformer_leads_with_its_reach_and_fits_the_screen():
    ran = run("analyze", "vit_b_16")
    assert "Receptive field the whole axis (global)" in ran.words
    assert "Local window 16 pixels" in ran.words
    assert ran.out.count("encoder_layer_0 to 11") == 1
    assert max(map(len, ran.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("spec", "cell"),
    [
        ("[{kernel: 5, padding: 2}]", "!2"),
        ("[{kernel: 3, dilation: 4, padding: causal}]", "!4"),
        ("[{kernel: 2, stride: 3}]", "!3"),
        ("[{kernel: 3}, {type: groupnorm}]", "!global"),
    ],
)
def test_a_warning_marks_only_the_cell_at_fault(spec, cell):
    assert [text for text, style in styled(spec_network(spec)) if style.bgcolor] == [cell]


def test_colour_needs_a_terminal_and_obeys_no_color(monkeypatch):
    assert "379" in dict(styled(str(CONFIGS / "detector.yaml")))
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in run("analyze", CONFIGS / "detector_centered.yaml").out  # `run` sets NO_COLOR.
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert Screen(io.StringIO()).has_colour


def test_a_narrow_screen_loses_the_bars_and_no_number():
    pieces = dict(styled(str(CONFIGS / "detector.yaml"), columns=56))
    assert "379" in pieces
    assert not any("█" in text for text in pieces)


def test_a_screen_without_unicode_gets_ascii():
    screen = Screen(file := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    print_analysis(screen, Job(str(CONFIGS / "resnet50.yaml")).verdict(enforced=False), View(is_brief=True))
    file.seek(0)
    assert "##########" in file.read()


def test_levels_are_one_table_and_named_after_their_own_blocks(project):
    ran = run("analyze", f"{project('blocks.py', BLOCKS)}:Levels", *IMAGE)
    levels = re.findall(r"^output\[(\d)\] +(\S+) +(\S+) +(\d+) +(\d+)$", ran.out, re.MULTILINE)
    # Each stage adds 2 · jump, doubles the jump, and adds 2 · jump again.
    assert levels == [
        ("0", "model.0.1.act", "32×32", "7", "2"),
        ("1", "model.1.1.act", "16×16", "19", "4"),
        ("2", "model.2.1.act", "8×8", "43", "8"),
    ]
    assert "Reported layer" not in ran.out


def test_a_shared_module_is_found_by_each_of_its_names():
    act = nn.ReLU()
    twice = nn.Sequential(nn.Conv1d(1, 1, 3), act, nn.Conv1d(1, 1, 3), act)
    model = nn.Sequential(nn.Sequential(nn.Conv1d(1, 1, 3), act), twice)

    def widths(layer):
        return [output["rf"][0] for output in rfcli.analyze(model, (1, 1, 32), layer=layer).to_dict()["outputs"]]

    assert [widths(name) for name in ("0.1", "0.1.call_3", "1.1", "1.1.call_2")] == [[3, 5, 7], [7], [5, 7], [7]]


def test_a_long_table_is_not_rolled_up_into_one_row(project):
    ran = run("analyze", f"{project('blocks.py', BLOCKS)}:Levels", *IMAGE, "--arg", "depth=20")
    assert 3 <= len(names(ran)) <= 40


@pytest.mark.parametrize(
    ("model", "depth", "expected", "params"),
    [
        ("Levels", 2, ["model.0", "model.1", "model.2"], 6 * (148 + 8) + 42),
        ("Turns", 1, ["convs.0", "norms.0", "convs.1", "norms.1", "blocks", "total"], 5 * (148 + 8)),
    ],
)
def test_by_depth_each_module_has_one_row_and_the_parameters_add_up(project, model, depth, expected, params):
    ran = run("analyze", f"{project('blocks.py', BLOCKS)}:{model}", *IMAGE, "--depth", depth)
    assert names(ran)[: len(expected)] == expected
    header, _, *lines = ran.out.split("\n\n")[1].splitlines()
    end = header.index("params") + len("params")
    cells = (re.search(r"[\d,]*$", line[:end].ljust(end))[0] for line in lines if line[0] != "┄")
    *parts, total = (int(cell.replace(",", "")) for cell in cells if cell)
    assert sum(parts) == total == params


def test_like_findings_print_once_and_mention_the_fix():
    ran = run("check", CONFIGS / "detector_centered.yaml")
    assert ran.out.count("error[future-padding]") == 1
    assert all(word in ran.words for word in ("stem", "down", "block5", "lines 8 to 13", "--fix", "7 errors"))
    assert run("check", CONFIGS / "detector_centered.yaml", "--all").out.count("error[future-padding]") == 7
    assert "--fix" not in run("check", CONFIGS / "gridding.yaml", "--no-holes").out


def test_the_cost_is_not_given_where_a_signal_is_left_out_of_it():
    class Enhancer(nn.Conv1d):
        def forward(self, sound, lips):
            return sound * super().forward(lips).repeat_interleave(4, -1)

    report = rfcli.analyze(Enhancer(6, 1, 1), [(1, 1, 64), (1, 6, 16)])
    assert (report.to_dict()["params"], report.to_dict()["macs"]) == (7, None)
    assert "multiply-adds" not in str(report)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_parameters_of_a_second_signal_are_in_no_row(is_shared):
    class Fusion(nn.Module):
        def __init__(self):
            super().__init__()
            self.sound, self.lips, self.head = nn.Conv1d(6, 8, 3), nn.Conv1d(6, 8, 5), nn.Conv1d(8, 1, 1)

        def forward(self, sound, lips):
            gain = (self.sound if is_shared else self.lips)(lips).mean(-1, keepdim=True)
            return self.head(self.sound(sound) * gain)

    model = Fusion()
    report = rfcli.analyze(model, [(1, 6, 64), (1, 6, 16)])
    rows = {row["name"].split(".")[0]: row["params"] for row in report.to_dict()["layers"] if row["params"]}
    assert rows == {name: sum(p.numel() for p in getattr(model, name).parameters()) for name in ("sound", "head")}


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv1d(1, 1, 3, padding=1), nn.ReLU())

    def forward(self, x):
        for _ in range(3):
            x = x + self.block(x)
        return x


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.ModuleList(nn.Conv1d(1, 1, kernel, padding="same") for kernel in (3, 7, 1))

    def forward(self, x):
        return [conv(x) for conv in self.block]


@pytest.mark.parametrize("model", [Looped, Bank])
def test_a_block_shows_its_last_call_and_the_branch_that_sees_furthest(model):
    block = to_dict(rfcli.analyze(model(), (1, 1, 32)), depth=1)["layers"][0]
    assert (block["name"], block["rf"], block["lookahead"]) == ("block", [7], 3)


@pytest.mark.parametrize(
    ("ignored", "left"),
    [("0.1", []), ("1.1", ["0.1"]), (["0.1.call_2"], ["0.1"]), ("0.0", ["0.1", "1.1"])],
)
def test_an_ignore_knows_a_shared_module_by_each_of_its_names(ignored, left):
    norm = nn.GroupNorm(1, 2)
    model = nn.Sequential(*(nn.Sequential(nn.Conv1d(2, 2, 1), norm) for _ in range(2)))
    report = rfcli.check(model, (1, 2, 16), max_length=32, ignore={"global-mixing": ignored})
    assert [finding.layer for finding in report.findings if finding.severity == "error"] == left


def test_like_findings_name_every_layer_of_a_repeat():
    spec = b"""
    - {name: a, kernel: 3, padding: same}
    - {name: b, kernel: 3, padding: same}
    - repeat: 3
      layers: [{name: c, kernel: 3, padding: same}]
    """
    layers = [finding["layer"] for finding in run("check", "-", "--format", "json", stdin=spec).json["findings"]]
    assert len(layers) == 5
    assert set(layers) <= set(run("check", "-", stdin=spec).words.replace(",", "").split())


def test_the_cost_is_not_given_after_a_graph_break():
    class ThroughNumpy(nn.Conv1d):
        def forward(self, x):
            return super().forward(torch.from_numpy(super().forward(x).detach().numpy().copy()))

    assert rfcli.analyze(ThroughNumpy(4, 4, 1), (1, 4, 64)).to_dict()["macs"] is None
