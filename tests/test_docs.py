"""Runs each page's examples in order. A block that starts with `# NAME` is a file; `...` stands for left-out lines."""

import re
import shlex
import shutil

import pytest
from helpers import CONFIGS, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def printed(command):
    ran = run(*shlex.split(command)[1:])
    assert ran.status < 2, ran.err
    return ran.out + ran.err


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```console|assert ", page.read_text())], ids=lambda page: page.stem
)
def test_the_examples_print_what_the_page_shows(page, project):
    shutil.copytree(CONFIGS, "configs")
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\S+\.\w+)\n", code):
            project(file[1], code)
        elif language == "python":
            exec(code, {})
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                pattern = "".join("(.*\n)*" if line == "...\n" else re.escape(line) for line in shown.splitlines(True))
                assert re.fullmatch(pattern, text := printed(command)), text


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")([\w./-]*)#?([\w-]*)[)"]', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
