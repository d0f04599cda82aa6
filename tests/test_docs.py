"""Runs each page's examples in order.

A block that starts with `# NAME` is a file, and `...` stands for left-out lines. Each command must exit 0, unless the
fence gives one status for each, as in "console exit=0,1". Markdown does not show that.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import CONFIGS, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(.*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def run_python(code):
    """Runs a block as a script in the page's folder would, and forgets the page's files that it imports."""
    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        exec(code, {})
    for file in Path.cwd().glob("*.py"):
        sys.modules.pop(file.stem, None)


def check_console(code, fence_options):
    examples = EXAMPLE.findall(code)
    statuses = fence_options.removeprefix(" exit=").split(",") if fence_options else [0] * len(examples)
    for (command, shown), status in zip(examples, statuses, strict=True):
        ran = run(*shlex.split(command)[1:])
        printed = ran.out + ran.err
        pattern = "".join("(.*\n)*" if line == "...\n" else re.escape(line) for line in shown.splitlines(True))
        assert ran.status == int(status), f"{command}\n{printed}"
        assert re.fullmatch(pattern, printed), f"{command}\n{printed}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```console|assert ", page.read_text())], ids=lambda page: page.stem
)
def test_the_examples_print_what_the_page_shows(page, project):
    shutil.copytree(CONFIGS, "configs")
    for language, fence_options, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\S+\.\w+)\n", code):
            project(file[1], code)
        elif language == "python":
            run_python(code)
        elif language == "console":
            check_console(code, fence_options)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")([\w./-]*)#?([\w-]*)[)"]', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]
