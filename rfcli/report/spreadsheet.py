"""Reports as CSV: one line per layer and axis, so that every cell holds one value."""

import csv
import io
from collections.abc import Iterable

from rfcli.report.data import layer_record
from rfcli.report.rows import View, rows_of
from rfcli.report.screen import printable
from rfcli.rules import Verdict

_PER_AXIS = ("kernel", "stride", "dilation", "rf", "jump", "offset", "holes", "reach")
_IN_MILLISECONDS = ("rf", "jump", "offset", "holes", "lookahead")
_IN_MILLIMETRES = ("rf", "jump", "offset", "holes")
_HEADER = (
    *("network", "layer", "type", "axis", "kernel", "stride", "dilation", "pad_before", "pad_after", "size"),
    *("rf", "jump", "offset", "holes", "reach", "lookahead"),
    *(f"{key}_ms" for key in _IN_MILLISECONDS),
    *("params", "macs"),
    *(f"{key}_mm" for key in _IN_MILLIMETRES),
)


def to_csv(verdicts: Iterable[Verdict], view: View) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _HEADER, lineterminator="\n")
    writer.writeheader()
    for verdict in verdicts:
        network = verdict.network
        for row in rows_of(verdict, view):
            record = layer_record(verdict, row)
            for axis, axis_name in enumerate(network.axes):
                line = {key: record[key] and record[key][axis] for key in _PER_AXIS}
                line |= {
                    "network": _as_text(network.name),
                    "layer": _as_text(row.name),
                    "type": _as_text(row.type),
                }
                line |= {"axis": _as_text(axis_name), "size": network.layers[row.layer].size[axis]}
                line |= zip(("pad_before", "pad_after"), (record["padding"] and record["padding"][axis]) or ())
                if axis == network.time_axis:
                    line["lookahead"] = record["lookahead"]
                    line |= {f"{key}_ms": value for key, value in (record["ms"] or {}).items()}
                line |= {f"{key}_mm": values[axis] for key, values in (record["mm"] or {}).items()}
                if axis == 0:  # Once per layer, so that the columns add up.
                    line |= {"params": row.params, "macs": row.macs}
                writer.writerow(line)
    return text.getvalue()


def _as_text(text: str) -> str:
    """Keeps a spreadsheet from running a name as a formula, and a terminal from acting on it."""
    return printable(f"'{text}" if text.startswith(("=", "+", "-", "@")) else text)
