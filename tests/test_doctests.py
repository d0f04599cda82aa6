"""Runs the examples in the source's docstrings."""

import doctest
from importlib import import_module

from helpers import ROOT


def test_the_examples_in_docstrings():
    files = [path for path in (ROOT / "rfcli").rglob("*.py") if ">>> " in path.read_text(encoding="utf-8")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    results = {name: doctest.testmod(import_module(name)) for name in names}
    assert results
    assert [name for name, result in results.items() if result.failed or not result.attempted] == []
