"""Reports are short, and their advice fits the cause."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, run
from torch import nn
from traced import Apply

import rfcli

SHAPE = (1, 4, 64)


def helps(model, shape=SHAPE, **options):
    return [own.help for own in rfcli.check(model, shape, **options).findings if own.severity == "error"]


def spectrum(x):
    return torch.stft(x, 16, 4, window=torch.ones(16), return_complex=True)


def test_a_centered_stft_is_told_not_to_center():
    found = helps(Apply(lambda x: spectrum(x).abs()), (1, 256))
    assert found and all("center=False" in own for own in found)


def test_no_delay_is_offered_for_a_wait():
    found = helps(Apply(lambda x: torch.istft(spectrum(x), 16, 4, window=torch.ones(16))), (1, 256))
    assert not any("F.pad" in own for own in found) and any("--max-latency" in own for own in found)


@pytest.mark.parametrize(("permuted", "amounts"), [(False, "(2, 0)"), (True, "(0, 0, 2, 0)")])
def test_the_padding_goes_where_time_lies_at_that_layer(permuted, amounts):
    conv = nn.Conv2d(1, 1, (3, 1) if permuted else (1, 3), padding="same")
    (help,) = helps(Apply(lambda x, own: own(x.mT if permuted else x), conv), (1, 1, 8, 64), layout="NCFT")
    assert f"`F.pad(x, {amounts})`" in help


@pytest.mark.parametrize(
    ("function", "is_a_statistic"),
    [
        (lambda x: x - x.mean(-1, keepdim=True), True),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x).abs()), False),
        (lambda x: F.linear(x, torch.ones(64, 64)), False),
        (lambda x: torch.cat([x, x[..., -1:].expand_as(x)], 1), False),
    ],
)
def test_a_running_statistic_is_offered_only_for_a_statistic(function, is_a_statistic):
    found = helps(Apply(function), layout="NCT")
    assert found and any("running statistic" in own for own in found) == is_a_statistic


def in_a_band(x):
    return F.scaled_dot_product_attention(x, x, x, torch.ones(x.shape[1], x.shape[1]).tril(2).triu(-5).bool())


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (in_a_band, "move its mask by 2 steps"),
        (lambda x: torch.stack([x[:, max(n - 2, 0) : n + 2].mean(1) for n in range(x.shape[1])], 1), "1 step earlier"),
    ],
)
def test_a_window_that_has_no_padding_is_not_told_to_pad(function, advice):
    (finding,) = rfcli.check(Apply(function), (1, 48, 4), layout="NTC").findings
    assert advice in finding.help
    assert "pad" not in finding.message + finding.help


def test_a_forecaster_is_told_of_the_horizon():
    assert "--horizon" in helps(nn.Linear(64, 24), layout="NCT")[-1]
    assert "--horizon" not in helps(nn.GroupNorm(1, 4))[-1]


def test_no_hint_at_a_layout_that_was_given():
    for layout, hints in ((None, True), ("NCT", False)):
        with pytest.raises(rfcli.RfcliError) as raised:
            rfcli.check(nn.Conv1d(5, 4, 3), SHAPE, layout=layout)
        assert ("--layout" in str(raised.value)) == hints


def test_a_call_goes_by_its_module():
    assert "Reported layer layer4, the last" in run("analyze", "resnet18").words
    assert "the output of layer4 (layer4.1.relu.call_2)" in run("analyze", "resnet18", "--all").words


MANY = "from torch import nn\nnet = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=1) for _ in range(120)))"


@pytest.mark.slow
def test_a_long_report_rolls_up_and_ends_with_its_summary(project):
    project("many.py", MANY)
    project("many.yaml", "- {kernel: 3, padding: same}\n" * 120)
    for target in ("many.py:net", "many.yaml"):
        lines = run("analyze", target).out.splitlines()
        assert len(lines) <= 100 and any(line.startswith("Reported layer") for line in lines[-15:])
        assert len(run("check", target, "--format", "json").json["findings"]) == 120
        assert len(run("check", target, "--format", "sarif").json["runs"][0]["results"]) == 120
        assert run("check", target, "--all").out.count("error[future-padding]") == 120


def test_a_green_run_of_many_targets_takes_a_line_or_two_each():
    targets = [CONFIGS / f"{name}.yaml" for name in ("detector", "tcn", "eeg", "gridding", "aspp")]
    targets += ["--target", 5]
    lines = run("check", *targets).out.splitlines()
    assert sum(line.startswith("PASS") for line in lines) == 5 and len(lines) <= 10
    assert "warning[holes]" in run("check", *targets, "--all").out


def files_named(*args):
    results = run("check", *args, "--format", "sarif").json["runs"][0]["results"]
    return {own["locations"][0].get("physicalLocation", {}).get("artifactLocation", {}).get("uri") for own in results}


def test_paths_start_at_the_repositorys_root(project, monkeypatch):
    project(".git/HEAD", "")
    project("nets/audio/net.yaml", "- {kernel: 3, padding: same}")
    monkeypatch.chdir("nets")
    monkeypatch.delenv("GITHUB_WORKFLOW_REF", raising=False)
    assert files_named("audio/net.yaml") == {"nets/audio/net.yaml"}
    assert "file=nets/audio/net.yaml," in run("check", "audio/net.yaml", "--format", "github").out
    stock = (
        "torch.nn:Conv1d",
        *(f"--arg={own}" for own in ("in_channels=2", "out_channels=2", "kernel_size=3", "padding=1")),
    )
    assert files_named(*stock) == {None}
    project("pyproject.toml", "")
    assert files_named(*stock) == {"pyproject.toml"}


RFCLI = [sys.executable, "-X", "importtime", "-m", "rfcli"]


def in_a_process(*args):
    ran = subprocess.run([*RFCLI, *args, "--format", "json"], capture_output=True, text=True)
    return json.loads(ran.stdout), " torch.nn\n" in ran.stderr


@pytest.mark.slow
def test_a_stock_model_needs_torch_only_once(cache_folder):
    first, second = (in_a_process("check", "squeezenet1_1", "--target", "100") for _ in range(2))
    assert first == (second[0], True) and not second[1]
    assert not in_a_process("show", "squeezenet1_1")[1]
    assert run("analyze", "squeezenet1_1", "--shape", "1,3,96,96", "--format", "json").json["input"] == [3, 96, 96]
    for file in cache_folder.iterdir():
        file.write_bytes(file.read_bytes()[:-9] + b"damaged!!")
    assert run("check", "squeezenet1_1", "--target", "100", "--format", "json").json == first[0]


def test_an_unwritable_cache_only_costs_time(cache_folder):
    cache_folder.write_text("a file in its place")
    assert run("analyze", "squeezenet1_1").status == 0


def test_a_users_model_is_never_kept(project, cache_folder):
    for padding, status in ((0, 0), (1, 1)):
        project("net.py", f"import torch\nnet = torch.nn.Conv1d(2, 2, 3, padding={padding})")
        assert run("check", "net.py:net").status == status
    assert not cache_folder.exists()


@pytest.mark.slow
def test_a_long_trace_shows_progress_on_a_terminal(project):
    project("net.py", "import rfcli.progress as own, torch\nown._LINE.next_at = 0\nnet = torch.nn.Conv1d(2, 2, 3)")
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-m", "rfcli", "check", "net.py:net"], stdout=subprocess.DEVNULL, stderr=terminal)
    shown = os.read(reader, 4096)
    os.close(terminal), os.close(reader)
    assert b"tracing" in shown and shown.endswith(b"\r\x1b[K")


ONE_BLOCK = """
from torch import nn
from torchvision.models.resnet import BasicBlock

def net():
    model = nn.Sequential()
    model.add_module("stage", BasicBlock(2, 2))
    return model
"""


@pytest.mark.parametrize("command", ["show", "tile", "locate --output 3,3", "verify", "erf --samples 1"])
def test_each_tool_calls_the_last_call_in_a_block_by_the_block(command, project):
    project("net.py", ONE_BLOCK)
    words = run(*command.split(), "net.py:net", "--shape", "1,2,24,24").words
    assert "stage" in words
    assert "call_2" not in words
