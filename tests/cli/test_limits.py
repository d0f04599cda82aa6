"""Whole processes at the edges: huge specs under a cap on memory, signals, pipes and odd terminals."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from helpers import CONFIGS, check_spec, run

pytestmark = pytest.mark.slow

RFCLI = [sys.executable, "-m", "rfcli"]


def capped(spec):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [*RFCLI, "analyze", "-", "--format", "json"]
    return subprocess.run(command, input=spec, capture_output=True, text=True, preexec_fn=cap)


def aliases(count, copies):
    body = ("&a{} {{repeat: 1, layers: [{}]}}".format(n, ", ".join([f"*a{n - 1}"] * copies)) for n in range(1, count))
    return "".join(f"- {entry}\n" for entry in ("&a0 [3]", *body))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("- {repeat: 1000000000, layers: [[3]]}", "more than 100,000 layers"),
        (
            "- {repeat: 999, layers: [{repeat: 999, layers: [{repeat: 999, layers: [[3]]}]}]}",
            "more than 100,000 layers",
        ),
        (aliases(40, 9), "more than 100,000 layers"),
        (aliases(300, 1), "nested more than 120"),
        ("&a [*a]", "an alias refers to"),
        ("[" * 1000 + "]" * 1000, "nested more than 120"),
        ("- {repeat: 60, layers: [{type: upsample, scale: 2}]}", "131,072 phases"),
        ("- {repeat: 16, layers: [{type: upsample, scale: 2}]}\n- {repeat: 999, layers: [[3]]}", "taps to follow"),
        ("- {type: pad, amount: [1000000000000, 0], mode: reflect}", "taps to follow"),
        ("- {repeat: 2000, layers: [[3, 2]]}", "limit of 1e+120"),
        ("#" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=range(11),
)
def test_past_a_limit_the_refusal_is_clear(spec, message):
    ran = capped(spec)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert message in ran.stderr


@pytest.mark.parametrize(
    ("spec", "rf", "jump", "holes"),
    [
        (f"- [3, 1, {10**15}]", 2 * 10**15 + 1, 1, None),
        ("- {repeat: 200, layers: [[3, 2]]}", 2**201 - 1, 2**200, 0),
        ("- [1000000, 1, 100]", 99_999_901, 1, 98_999_901),
        ("- {repeat: 5000, layers: [[3, 1, 10000]]}", 10**8 + 1, 1, None),
        (str([[2, 1, 2**level] for level in range(20, 0, -1)]), 2**21 - 1, 1, 2**20 - 1),
    ],
    ids=range(5),
)
def test_a_huge_field_keeps_its_width_and_jump(spec, rf, jump, holes):
    summary = json.loads(capped(spec).stdout)["summary"]
    assert (summary["rf"], summary["jump"], summary["holes"]) == ([rf], [jump], [holes])


def test_holes_that_are_not_counted_do_not_pass_for_none():
    assert not check_spec([[3, 1, 10**15]], no_holes=True)["passed"]


@pytest.mark.parametrize("args", [["check", CONFIGS / "detector_centered.yaml"], ["schema"], ["--help"]])
def test_a_closed_pipe_is_no_verdict(args):
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([*RFCLI, *args], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (2, b"")


def test_ctrl_c_ends_quietly(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(600)")

    def interruptible():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        [*RFCLI, "check", "slow.py:Net"], cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=interruptible
    ) as process:
        while b"ready" not in (line := process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == (b"", 130)


@pytest.mark.parametrize("command", ["analyze", "show"])
def test_a_terminal_that_is_not_utf_8(command):
    spec = "- {name: début, kernel: 3x5, dilation: 2}".encode()
    ran = subprocess.run(
        [*RFCLI, command, "-"], input=spec, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert ran.returncode == 0
    assert ran.stdout.replace(rb"d\xe9but", b"").count(b"\\") == 0


@pytest.mark.parametrize(
    ("settings", "coloured"),
    [({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False), ({}, False)],
)
def test_colour(settings, coloured):
    plain = {key: value for key, value in os.environ.items() if not key.endswith("_COLOR")}
    ran = subprocess.run([*RFCLI, "check", CONFIGS / "tcn.yaml"], capture_output=True, env=plain | settings)
    assert (b"\x1b[" in ran.stdout) == coloured


def test_completion_and_version():
    words = {"_RFCLI_COMPLETE": "complete_bash", "COMP_WORDS": "rfcli check --max-lo", "COMP_CWORD": "2"}
    assert subprocess.run(RFCLI, capture_output=True, env=os.environ | words).stdout == b"--max-lookahead\n"
    assert run("--version").out.startswith("rfcli 0.")


@pytest.mark.parametrize("command", ["export", "plot"])
def test_an_unwritable_path(command, tmp_path):
    ran = run(command, CONFIGS / "tcn.yaml", "-o", tmp_path / "none" / {"export": "net.py", "plot": "net.png"}[command])
    assert ran.status == 2
    assert "there is no folder" in ran.err


@pytest.mark.parametrize("crash", [ZeroDivisionError(), SystemExit(1), MemoryError()])
def test_a_crash_is_no_verdict(crash, monkeypatch):
    def crashing(*_):
        raise crash

    monkeypatch.setattr("rfcli.project.targets.analyse", crashing)
    assert run("check", CONFIGS / "tcn.yaml").status == 2


@pytest.mark.parametrize("source", ["raise SystemExit(0)", "def Net():\n    raise SystemExit(0)"])
def test_a_model_that_exits_does_not_pass(source, project):
    project("net.py", source)
    assert run("check", "net.py:Net").status == 2
