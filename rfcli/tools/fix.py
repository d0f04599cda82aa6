"""`check --fix` and `--diff`: write fixes into a spec's text. Everything but the changed values keeps its bytes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import unified_diff
from pathlib import Path

import yaml

from rfcli.errors import RfcliError
from rfcli.frontends.spec.document import YamlNode
from rfcli.frontends.spec.reader import SpecFile, read_spec
from rfcli.network import edited
from rfcli.project.files import check_writable, write_file
from rfcli.project.jobs import Job, verdict_on
from rfcli.rules import Fix, Verdict
from rfcli.units import counted

Span = tuple[int, int]


Fixed = tuple[SpecFile, set[int]]
"""The new spec, and the layers that were fixed."""
_MOST_ROUNDS = 5


def fixed(spec: SpecFile, fixes: Iterable[Fix]) -> Fixed:
    """Applies the fixes. A value shared through a repeat or an alias is changed only if that suits every layer."""
    text = spec.text
    by_text: dict[frozenset[tuple[Span, str]], list[Fix]] = defaultdict(list)
    for fix in fixes:
        given = spec.origins[fix.changes[0].layer].item.given
        if all(key in given for key in fix.keys):
            by_text[frozenset(_replacement(text, given[key], value) for key, value in fix.keys.items())].append(fix)

    def attempt(chosen: list[frozenset[tuple[Span, str]]]) -> Fixed | None:
        if not chosen:
            return None
        pieces, done = [], 0
        for (start, end), value in sorted({replacement for group in chosen for replacement in group}):
            if start < done or "#" in text[start:end]:
                return None
            pieces += [text[done:start], value]
            done = end
        after = "".join(pieces) + text[done:]
        made = [fix for group in chosen for fix in by_text[group]]
        meant, _ = edited(spec.network, (change for fix in made for change in fix.changes))
        try:
            result = read_spec(after.encode(spec.encoding), spec.file)
        except RfcliError:
            return None
        as_meant = [layer.edges for layer in result.network.layers] == [layer.edges for layer in meant.layers]
        return (result, {fix.changes[0].layer for fix in made}) if as_meant else None

    whole = attempt(list(by_text)) or attempt([group for group in by_text if attempt([group])])
    return whole or (spec, set())


def _replacement(text: str, node: YamlNode, value: str) -> tuple[Span, str]:
    start, end = node.span
    if text[:start].rstrip().removesuffix(":").rstrip().endswith('"'):
        # After a quoted key the file may be JSON. A JSON value is valid in YAML too.
        value = json.dumps(yaml.safe_load(value))
    anchor = re.compile(r"&\S+\s+").match(text, start, end)
    start = anchor.end() if anchor else start
    # A block list may have the same indentation as its key, but the value that replaces it may not.
    return (start, end), "  " + value if text.startswith("- ", start) else value


@dataclass(frozen=True)
class FixResult:
    verdict: Verdict
    """The verdict on the file as it now is on disk."""
    patch: str
    summary: str


def checked_after_fixes(job: Job, *, write: bool) -> FixResult:
    """Fixes a spec's padding until no fix is left, and writes the file if `write` is set."""

    if write and job.model == "-":
        raise RfcliError("--fix needs a file to write to; --diff works on standard input")
    with job.opened() as loaded:
        if loaded.expected.from_layer is not None:
            raise RfcliError("--from cannot be combined with --fix or --diff, which mend the whole spec")
        verdict = verdict_on(loaded, enforced=True)
    if loaded.spec is None:
        return FixResult(
            verdict, "", f"{job.model}: only specs are fixed; the findings say what to change in the code."
        )
    spec, after, fixed_layers = loaded.spec, verdict, set[int]()
    # One fix can uncover a leak that a larger one hid.
    for _ in range(_MOST_ROUNDS):
        fixes = (finding.fix for finding in after.findings if finding.severity == "error")
        changed, layers = fixed(spec, (fix for fix in fixes if fix and fix.keys))
        if changed.content == spec.content:
            break
        spec, fixed_layers = changed, fixed_layers | layers
        after = verdict_on(replace(loaded, network=job.adopted(spec.network)), enforced=True)
    file = spec.file
    if write and fixed_layers:
        check_writable(Path(file), overwrite=True)
        write_file(Path(file), spec.content)
    left = sum(finding.severity == "error" for finding in after.findings)
    summary = f"{file}: {'fixed' if write else 'would fix'} {counted(len(fixed_layers), 'layer')}"
    summary += f"; {counted(left, 'error')} cannot be fixed by a change of padding alone." if left else "."
    if fixed_layers:  # The fixes rest on what was assumed, and the new padding would hide that from the next run.
        summary = " ".join([summary, *loaded.spec.network.notes])
    lines = unified_diff(loaded.spec.text.splitlines(True), spec.text.splitlines(True), file, file)
    patch = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return FixResult(after if write else verdict, patch, summary)
