"""`check --fix` and `--diff`: from a report's findings to a changed spec file."""

from dataclasses import dataclass, replace
from difflib import unified_diff
from pathlib import Path

from rfcli.errors import RfcliError
from rfcli.files import check_writable, write_file
from rfcli.jobs import Job, report_on
from rfcli.report import Report
from rfcli.wording import counted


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
    loaded = job.load()
    report = report_on(loaded, enforced=True)
    if loaded.spec is None:
        return Outcome(report, "", f"{job.model}: only specs are fixed; the findings say what to change in the code.")
    file = loaded.spec.file
    errors = [finding for finding in report.findings if finding.severity == "error"]
    result = fixed(loaded.spec, (Edit(one.fix.keys, one.fix.changes) for one in errors if one.fix and one.fix.keys))
    after = report_on(replace(loaded, network=job.adopted(result.spec.network)), enforced=True)
    if write and result.count:
        check_writable(Path(file), overwrite=True)
        write_file(Path(file), result.spec.content)
    left = sum(finding.severity == "error" for finding in after.findings)
    summary = f"{file}: {'fixed' if write else 'would fix'} {counted(result.count, 'layer')}"
    summary += f"; {counted(left, 'error')} cannot be fixed by a change of padding alone." if left else "."
    lines = unified_diff(result.before.splitlines(True), result.after.splitlines(True), file, file)
    patch = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return Outcome(after if write else report, patch, summary)
