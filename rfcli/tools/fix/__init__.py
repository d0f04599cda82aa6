"""`check --fix` and `--diff`: from a verdict's findings to a changed spec file."""

from dataclasses import dataclass, replace
from difflib import unified_diff
from pathlib import Path

from rfcli.errors import RfcliError
from rfcli.project.files import check_writable, write_file
from rfcli.project.jobs import Job, verdict_on
from rfcli.rules import Verdict
from rfcli.units import counted

_MOST_ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    """Of the file as it now stands."""
    patch: str
    summary: str


def checked_after_fixes(job: Job, *, write: bool) -> Outcome:
    from rfcli.tools.fix.rewriting import fixed

    if write and job.model == "-":
        raise RfcliError("--fix needs a file to write to; --diff works on standard input")
    with job.opened() as loaded:
        verdict = verdict_on(loaded, enforced=True)
    if loaded.spec is None:
        return Outcome(verdict, "", f"{job.model}: only specs are fixed; the findings say what to change in the code.")
    spec, after, mended = loaded.spec, verdict, set[int]()
    # One fix can uncover a leak that a larger one hid.
    for _ in range(_MOST_ROUNDS):
        fixes = (finding.fix for finding in after.findings if finding.severity == "error")
        changed, layers = fixed(spec, (fix for fix in fixes if fix and fix.keys))
        if changed.content == spec.content:
            break
        spec, mended = changed, mended | layers
        after = verdict_on(replace(loaded, network=job.adopted(spec.network)), enforced=True)
    file = spec.file
    if write and mended:
        check_writable(Path(file), overwrite=True)
        write_file(Path(file), spec.content)
    left = sum(finding.severity == "error" for finding in after.findings)
    summary = f"{file}: {'fixed' if write else 'would fix'} {counted(len(mended), 'layer')}"
    summary += f"; {counted(left, 'error')} cannot be fixed by a change of padding alone." if left else "."
    lines = unified_diff(loaded.spec.text.splitlines(True), spec.text.splitlines(True), file, file)
    patch = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return Outcome(after if write else verdict, patch, summary)
