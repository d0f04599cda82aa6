"""`check --fix` and `--diff`: from a report's findings to a changed spec file."""

from dataclasses import dataclass, replace
from difflib import unified_diff
from pathlib import Path

from rfcli.errors import RfcliError
from rfcli.files import check_writable, write_file
from rfcli.jobs import Job, report_on
from rfcli.report import Report
from rfcli.wording import counted

_MOST_ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    report: Report
    """Of the file as it now stands."""
    patch: str
    summary: str


def checked_after_fixes(job: Job, *, write: bool) -> Outcome:
    from rfcli.spec.fixing import Edit, fixed

    if write and job.model == "-":
        raise RfcliError("--fix needs a file to write to; --diff works on standard input")
    with job.opened() as loaded:
        report = report_on(loaded, enforced=True)
    if loaded.spec is None:
        return Outcome(report, "", f"{job.model}: only specs are fixed; the findings say what to change in the code.")
    spec, after, mended = loaded.spec, report, set[int]()
    # One fix can uncover a leak that a larger one hid.
    for _ in range(_MOST_ROUNDS):
        fixes = (finding.fix for finding in after.findings if finding.severity == "error")
        changed, layers = fixed(spec, (Edit(fix.keys, fix.changes) for fix in fixes if fix and fix.keys))
        if changed.content == spec.content:
            break
        spec, mended = changed, mended | layers
        after = report_on(replace(loaded, network=job.adopted(spec.network)), enforced=True)
    file = spec.file
    if write and mended:
        check_writable(Path(file), overwrite=True)
        write_file(Path(file), spec.content)
    left = sum(finding.severity == "error" for finding in after.findings)
    summary = f"{file}: {'fixed' if write else 'would fix'} {counted(len(mended), 'layer')}"
    summary += f"; {counted(left, 'error')} cannot be fixed by a change of padding alone." if left else "."
    lines = unified_diff(loaded.spec.text.splitlines(True), spec.text.splitlines(True), file, file)
    patch = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return Outcome(after if write else report, patch, summary)
