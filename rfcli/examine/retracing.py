"""Traces a model again, with something changed."""

from dataclasses import replace

from rfcli.errors import RfcliError
from rfcli.harness.runner import quietly
from rfcli.network import Network
from rfcli.trace import Trace, trace_layers


def trace_again(trace: Trace, length: int, rows: int | None = None, **changes: object) -> Trace | None:
    """None if the model refuses such an input."""
    try:
        with quietly():
            return trace_layers(trace.subject.at(length, rows), replace(trace.settings, **changes))  # type: ignore[arg-type]
    except RfcliError:
        return None


def has_layer(network: Network, name: str | None) -> bool:
    return name is None or name in network.group_outputs or any(layer.name == name for layer in network.layers)
