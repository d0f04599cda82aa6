"""Traces a model again, with something changed."""

from dataclasses import replace

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace import Trace, trace_layers
from rfcli.model.sandbox import quietly
from rfcli.network import Network


def trace_again(trace: Trace, length: int, rows: int | None = None, **changes: object) -> Trace | None:
    """Traces the model at this length, with these settings changed; None if it refuses such an input."""
    try:
        with quietly():
            return trace_layers(trace.subject.at(length, rows), replace(trace.settings, **changes))  # type: ignore[arg-type]
    except RfcliError:
        return None


def has_layer(network: Network, name: str | None) -> bool:
    return name is None or name in network.group_outputs or any(layer.name == name for layer in network.layers)
