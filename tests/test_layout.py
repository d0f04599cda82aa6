"""What the import contracts in pyproject.toml cannot say of the source."""

import re

from helpers import ROOT

SOURCES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "rfcli").rglob("*.py")}


def test_one_file_uses_pytorchs_private_interfaces():
    private = re.compile(r"\b(torch|nn|func|form)(\.\w+)*\._[a-zA-Z]")
    assert [name for name, text in SOURCES.items() if private.search(text)] == ["rfcli/model/operators.py"]


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = [name.split("/")[-2] for name in SOURCES if name.endswith("__init__.py")]
    assert [package for package in packages if f"{package}/" not in page] == []
