"""A measured effective field in words."""

from collections.abc import Iterator

from rfcli.report import prose
from rfcli.report.effective import estimate_lines, object_text
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading, print_notes
from rfcli.rules.wording import Line
from rfcli.tools.erf.measurement import Measurement
from rfcli.units import decimal


def print_measurement(screen: Screen, measurement: Measurement) -> None:
    print_heading(screen, measurement.analysis.network)
    print_notes(screen, measurement.notes)
    screen.paragraph(_lines(measurement))


def _lines(measurement: Measurement) -> Iterator[Line]:
    analysis, record = measurement.analysis, measurement.record
    name = analysis.network.title_of(measurement.layer)
    yield "Output", f"{','.join(map(str, measurement.output))} of {name}, over {measurement.source}"
    yield "Receptive field", prose.window_text(analysis.network, analysis.fields[measurement.layer])
    yield from estimate_lines(analysis, record["effective"])
    if area := record["area"]:
        parts = (f"{share}% in {decimal(100 * part)}%" for share, part in area["holding"].items())
        yield "Influence", f"{', '.join(parts)} of the {area['of']}"
    if record["object"]:
        yield "Object", object_text(analysis, measurement.layer, record["object"])
