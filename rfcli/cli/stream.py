"""`rfcli stream`: the plan for running live, the streaming version as an ONNX file, and the check of another one."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import complain, remark, show
from rfcli.errors import CannotStream, RfcliError
from rfcli.project.files import check_writable
from rfcli.project.jobs import Job, chunk_of, verdict_on
from rfcli.project.lengths import require_time_axis
from rfcli.project.targets import file_of
from rfcli.report.data import to_json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_stream_check


@options.for_targets(without="spacing")
def command(
    flags: Job,
    target: options.OneTarget,
    chunk: options.Chunk = None,
    against: options.Streaming = None,
    against_arg: options.AgainstArg = None,
    against_call_arg: options.AgainstCallArg = None,
    prompt: options.Prompt = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write the streaming version, as ONNX.")
    ] = None,
    force: options.Force = False,
    max_length: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With -o: the longest stream, where a cache must grow.")
    ] = None,
    form: options.Format = options.TextOrJson.text,
) -> int:
    """Plan, write or check the streaming version of a network.

    Exits 1 if the network cannot stream, or if the two differ.

    \b
    rfcli stream detector.yaml
    rfcli stream model.py:Net --shape 1,4,1024 -o step.onnx
    rfcli stream model.py:Net --against model.py:Live --shape 1,4,1024 --chunk 16
    """
    streaming = options.against(against, against_arg, against_call_arg, prompt)
    if output and streaming:
        raise RfcliError("-o writes a streaming version, and --against checks one of yours. Give one of them")
    if max_length and not output:
        raise RfcliError("--max-length is for the streaming version that -o writes")
    expected = replace(flags.expected, chunk=chunk, max_length=max_length)
    job = options.job_for(target, replace(flags, expected=expected, against=streaming))
    if output:
        return _write(job, output, force, form)
    if streaming:
        verdict = job.stream_verdict()
        print(to_json(verdict)) if form is options.TextOrJson.json else print_stream_check(Screen(sys.stdout), verdict)
        return 0 if verdict.passed else CHECK_FAILED
    from rfcli.tools.stream import plan_record, print_plan

    with job.without_questions().opened() as loaded:
        require_time_axis(loaded.network, "rfcli stream")
        loaded.network.require_same_axes("rfcli stream")
        verdict = verdict_on(loaded, enforced=False)
    record = plan_record(verdict, chunk_of(loaded))
    show(form, record, partial(print_plan, verdict.analysis))
    return CHECK_FAILED if record["obstacle"] else 0


def _write(job: Job, output: Path, force: bool, form: options.TextOrJson) -> int:
    source = file_of(job.model)
    check_writable(output, overwrite=force, endings=(".onnx",), inputs=[Path(source)] if source else [])
    from rfcli.frontends.models import require_onnx
    from rfcli.project.streams import stream_of
    from rfcli.tools.step_graph import print_written, written_record

    require_onnx(str(output))
    for note in job.notes:
        remark(f"note: {note}")
    try:
        stream = stream_of(job)
        stream.export(output)
    except CannotStream as error:
        complain(CannotStream(f"cannot stream: {error.message}", error.place))
        return CHECK_FAILED
    show(form, written_record(job, stream, output), print_written)
    return 0
