"""`rfcli stream`: the plan for running live, and whether a streaming version is right."""

import sys
from dataclasses import replace
from functools import partial

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import show
from rfcli.project.jobs import Job, chunk_of, require_time_axis, verdict_on
from rfcli.report.data import to_json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_stream_check


@options.for_targets()
def command(
    flags: Job,
    target: options.OneTarget,
    chunk: options.Chunk = None,
    against: options.Streaming = None,
    against_arg: options.AgainstArg = None,
    against_call_arg: options.AgainstCallArg = None,
    prompt: options.Prompt = None,
    form: options.Format = options.TextOrJson.text,
) -> int:
    """Plan how to run a network live, or check a streaming version.

    Exits 1 if the network cannot stream, or if the two differ.

    \b
    rfcli stream detector.yaml
    rfcli stream model.py:Net --against model.py:Live --shape 1,4,1024 --chunk 16
    """
    streaming = options.against(against, against_arg, against_call_arg, prompt)
    job = options.job_for(target, replace(flags, expected=replace(flags.expected, chunk=chunk), against=streaming))
    if streaming:
        verdict = job.stream_verdict()
        print(to_json(verdict)) if form is options.TextOrJson.json else print_stream_check(Screen(sys.stdout), verdict)
        return 0 if verdict.passed else CHECK_FAILED
    from rfcli.tools.stream import plan_record, print_plan

    with job.opened() as loaded:
        require_time_axis(loaded.network, "rfcli stream")
        verdict = verdict_on(loaded, enforced=False)
    record = plan_record(verdict, chunk_of(loaded))
    show(form, record, partial(print_plan, verdict.analysis))
    return CHECK_FAILED if record["obstacle"] else 0
