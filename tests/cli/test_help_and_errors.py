"""The groups in `--help`, and the wrapping of errors."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

from helpers import run

SPEC = "input: [56, 56, 64]\nlayers: [[3]]"


def test_help_groups_the_commands_without_rich_styles():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "rfcli", "--help"], capture_output=True, text=True)
    assert re.search(r"Test it:\n  check    Exit 1 .*\n  verify   Run ", ran.stdout)
    assert "rich.console" not in ran.stderr


def test_an_error_is_wrapped_only_on_a_terminal(project):
    path = "a file with many spaces in its very long name.yaml"
    project(path, SPEC)
    (plain,) = run("check", path).err.splitlines()
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 56, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    command = [sys.executable, "-m", "rfcli", "check", path]
    assert subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment).returncode == 2
    lines = os.read(reader, 4096).decode().splitlines()
    os.close(terminal), os.close(reader)
    assert " ".join(line.strip() for line in lines) == plain
    assert max(map(len, lines)) <= 56
    assert all(any(whole in line for line in lines) for whole in [path, *re.findall("`.*?`", plain)])
