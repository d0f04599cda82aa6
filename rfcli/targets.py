"""Tells which front end a target needs. A spec never imports torch."""

import os
import sys
from pathlib import Path

from rfcli.errors import Place, RfcliError, suggest
from rfcli.network import Network
from rfcli.tracing_options import TraceOptions

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def load_network(target: str, options: TraceOptions) -> Network:
    if target.endswith(".py"):
        raise RfcliError(f"name the model in it, as in {target}:MyModel", Place(target))
    if not _is_spec(target):
        from rfcli.trace import trace_target

        return trace_target(target, options)
    if given := options.first_given():
        raise RfcliError(f"{given} is for PyTorch models; a spec states its own `input` and `axes`", Place(target))
    from rfcli.spec import read_spec

    if target == "-":
        return read_spec(sys.stdin.buffer.read(), "<stdin>")
    return read_spec(_content(Path(target)), target)


def _is_spec(target: str) -> bool:
    if target == "-" or target.lower().endswith(_SPEC_SUFFIXES) or os.path.isfile(target):
        return True
    return ":" not in target and (os.sep in target or "." in target)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        neighbours = (str(other) for other in path.parent.glob("*") if other.suffix in _SPEC_SUFFIXES)
        raise RfcliError(f"no such file.{suggest(str(path), neighbours, most=1)}", Place(str(path))) from None
    except OSError as error:
        raise RfcliError(f"cannot read it: {error.strerror}", Place(str(path))) from None
