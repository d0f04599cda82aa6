"""A pytest plugin that writes down the JSON report of every verdict. docs/architecture.md says how to use it."""

import json
import os
import re
from hashlib import sha1
from pathlib import Path

import pytest
import torch

from rfcli.project.jobs import Job
from rfcli.report.data import to_dict

SOURCE_LINE = re.compile(r'"file": [^,]*, "line": \w+|[\w./-]+\.py:\d+|/[\w./-]+/')


@pytest.fixture(autouse=True)
def record_reports(request, monkeypatch):
    reports, judge = [], Job.verdict

    def recording(job, **options):
        verdict = judge(job, **options)
        reports.append(SOURCE_LINE.sub("…", json.dumps(to_dict(verdict))))
        return verdict

    torch.manual_seed(0)
    monkeypatch.setattr(Job, "verdict", recording)
    yield
    if reports:
        folder, test = Path(os.environ["RFCLI_RECORD"]), request.node
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{test.originalname[:80]}-{sha1(test.name.encode()).hexdigest()[:8]}"
        (folder / name).write_text("\n".join([test.name, *reports]).replace(", ", ",\n"))
