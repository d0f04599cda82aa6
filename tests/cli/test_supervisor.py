"""Only a verdict exits 0 or 1, whatever a model does to its process. These run the real command."""

import functools
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import CONFIGS, run

pytestmark = pytest.mark.slow

MODEL = """
import atexit, ctypes, os, sys, threading, time
import torch

{setup}


class Net(torch.nn.Conv1d):
    def __init__(self, padding=0):
        super().__init__(4, 4, 3, padding=padding)

    def {method}(self, *args):
{effect}
        return super().{method}(*args)
"""
CHECK = ("check", "net.py:Net", "--shape", "1,4,64", "--format", "json")
FORKED = [sys.executable, "-m", "rfcli"]
SPAWNED = [sys.executable, "-c", "from rfcli.cli import main, supervisor; supervisor._FORKS = False; main()"]
"""As on Windows and macOS."""
either_way = pytest.mark.parametrize("start", [FORKED, SPAWNED], ids=["forked", "spawned"])
on_posix = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")


@pytest.fixture
def net(project):
    def write(effect="pass", setup="", method="forward"):
        project("net.py", MODEL.format(setup=setup, method=method, effect=textwrap.indent(effect, " " * 8)))

    return write


def command(*args, start=FORKED, **options):
    return subprocess.run([*start, *map(str, args)], capture_output=True, text=True, timeout=300, **options)


@either_way
def test_statuses_and_standard_input_pass_through(start):
    specs = ("- {kernel: 3, padding: causal}", "- {kernel: 3, padding: same}", "- {kernle: 3}")
    results = [command("check", "-", start=start, input=spec) for spec in specs]
    assert [(ran.returncode, "FAIL" in ran.stdout) for ran in results] == [(0, False), (1, True), (2, False)]
    assert command("--help", start=start).returncode == 0


@pytest.mark.parametrize(
    ("start", "setup", "effect", "words"),
    [
        (FORKED, "os._exit(0)", "pass", "ended the process, with status 0"),
        (SPAWNED, "os._exit(1)", "pass", "ended the process, with status 1"),
        (FORKED, "", "ctypes.string_at(0)", "crashed"),
    ],
)
def test_a_process_that_dies_gives_2(net, start, setup, effect, words):
    net(effect, setup)
    ran = command(*CHECK, "--arg", "padding=1", start=start)
    assert (ran.returncode, ran.stdout, words in ran.stderr) == (2, "", True), ran.stderr


@pytest.mark.parametrize("method", ["forward", "eval", "modules"])
@pytest.mark.parametrize("effect", ["sys.exit(0)", "sys.exit(1)", "raise BaseException('no')"])
def test_an_exit_or_any_exception_gives_2(net, method, effect):
    net(effect, method=method)
    ran = run(*CHECK, "--arg", "padding=1")
    assert (ran.status, ran.out, "Traceback" in ran.err, "net.py:" in ran.err) == (2, "", False, True), ran.err


@either_way
def test_nothing_but_the_report_reaches_standard_output_and_no_thread_holds_the_run_up(net, start):
    setup = """
os.system("echo a program")
atexit.register(print, "at exit")
threading.Thread(target=lambda: [print("a thread") or time.sleep(0.01) for _ in iter(int, 1)]).start()
"""
    effect = """
os.write(1, b"descriptor"), sys.stdout.buffer.write(b"buffer"), print("original", file=sys.__stdout__)
threading.Thread(target=time.sleep, args=[1e6]).start()
"""
    net(effect, setup)
    ran = command(*CHECK, start=start)
    assert (ran.returncode, json.loads(ran.stdout)["cross_check"]["obstacle"]) == (0, None), ran.stderr[-500:]
    assert all(words in ran.stderr for words in ("a program", "a thread", "descriptor", "buffer", "original"))


def test_an_exit_handler_may_take_its_time(net, tmp_path):
    net(setup="atexit.register(lambda: time.sleep(3) or open('flushed', 'w').close())")
    assert (command(*CHECK).returncode, (tmp_path / "flushed").exists()) == (0, True)


@on_posix
def test_a_parent_that_ignores_its_children():
    ignoring = functools.partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    assert command("check", "-", input="- {kernel: 3, padding: same}", preexec_fn=ignoring).returncode == 1


@on_posix
@pytest.mark.parametrize(
    ("number", "effect", "status"),
    [
        (signal.SIGINT, "while True: pass", 130),
        (signal.SIGINT, "while True:\n    try: sum(iter(int, 1))\n    except BaseException: pass", 130),
        (signal.SIGTERM, "while True: pass", -signal.SIGTERM),
    ],
)
def test_a_signal_ends_both_processes(net, number, effect, status):
    net(f"print('running', flush=True)\n{effect}")
    with subprocess.Popen([*FORKED, *CHECK], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "running\n"
        process.send_signal(number)
        assert process.communicate(timeout=60) == ("", "")  # The pipes stay open while the child lives.
    assert process.returncode == status


@on_posix
def test_a_closed_pipe_gives_2_in_silence():
    reading, writing = os.pipe()
    os.close(reading)
    ran = subprocess.run([*FORKED, "analyze", CONFIGS / "detector.yaml"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ran.returncode, ran.stderr) == (2, b"")
