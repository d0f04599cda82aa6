import sys
import textwrap

import pytest
import torch

# The tensors here are tiny; more threads only wait for each other, and stall on a busy machine.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the first case of each test that is not marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first_cases = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                first_cases.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = first_cases.values()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "rfcli"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder, and a function that writes a file into it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write
