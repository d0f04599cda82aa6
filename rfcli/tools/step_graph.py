"""`rfcli stream -o`: what the written step graph takes and gives, as JSON and as text."""

from collections.abc import Iterator
from pathlib import Path

from rfcli.errors import listing
from rfcli.project.jobs import Job
from rfcli.project.targets import is_spec
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Screen
from rfcli.rules.phrases import Line
from rfcli.stream.live.stream import Stream
from rfcli.units import counted


def written_record(job: Job, stream: Stream, file: Path) -> Json:
    states = stream.initial_state()
    return {
        "schema": SCHEMA,
        "name": job.name or ("<stdin>" if job.model == "-" else job.model),
        "file": str(file),
        "hop": stream.hop,
        "per_hop": stream.outputs_per_hop,
        "delay": stream.delays,
        "warm_up": stream.warm_ups,
        "max_length": stream.max_length,
        "states": [list(state.shape) for state in states],
        "bytes": sum(state.nbytes for state in states),
        "random_weights": is_spec(job.model),
    }


def print_written(screen: Screen, record: Json) -> None:
    screen.paragraph(_lines(record))


def _lines(record: Json) -> Iterator[Line]:
    def outputs(key: str) -> str:
        return listing(counted(count, "output") for count in record[key])

    yield "Wrote", f"{record['file']}, which equals {record['name']} in onnxruntime"
    if record["random_weights"]:
        yield "Weights", "random, since a spec has none"
    yield "Each call", f"takes {counted(record['hop'], 'step')}, and gives {outputs('per_hop')}"
    grows = any(0 in shape for shape in record["states"])
    size = "A cache grows with each call" if grows else f"{record['bytes']:,} bytes"
    yield (
        "State",
        f"{counted(len(record['states']), 'tensor')}, all zeros at first. {size}" if record["states"] else "none",
    )
    yield "Delay", f"drop {outputs('delay')} at the start" if any(record["delay"]) else "none"
    if any(record["warm_up"]):
        yield "Warm-up", f"{outputs('warm_up')} after the delay read zeros where the model pads with copies"
    if record["max_length"]:
        yield "Ends", f"after {counted(record['max_length'], 'step')}"
