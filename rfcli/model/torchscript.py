"""Loads a TorchScript file, and reads from compiled code what no hook can see while it runs."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.model.operators import script_methods

_MAKE_TEXT = ("aten::str", "aten::format", "aten::percentFormat")
_ONLY_SHOW_TEXT = ("prim::RaiseException", "prim::Print", "aten::warn")


def torchscript_file(file: str) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.load` is")  # It is deprecated, which the user cannot help.
        model: nn.Module = torch.jit.load(file, map_location="cpu")
    return model


def require_followable(model: nn.Module, name: str, method: str = "forward") -> None:
    """Raises if compiled code in the model takes values out of tensors, or writes a file, without an operator."""
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, method.partition(".")[0]):
        raise RfcliError(f"{name}: its TorchScript module has no `{method}` to call")
    for node in _nodes_of(model, {"forward", method.rpartition(".")[2]}):
        if action := _hidden_action(node):
            problem = f"its TorchScript code {action}, which rfcli cannot follow in compiled code"
            raise RfcliError(f"{name}: {problem}. Check the Python model that it was made from")


def hidden_action_of(function: Any) -> str | None:
    """Says what a scripted function or method does without an operator, if anything."""
    try:
        graph = function.inlined_graph
    except RuntimeError:  # A method of a C++ class, such as packed weights, has no graph.
        return None
    return next(filter(None, map(_hidden_action, _nodes_in(graph))), None)


def script_literals(model: nn.Module, reachable: Iterable[object]) -> Iterator[int]:
    """Yields the integers that are written out in the model's compiled code, and in the functions that it can reach."""
    graphs = (found.inlined_graph for found in reachable if isinstance(found, torch.jit.ScriptFunction))
    nodes = chain(_nodes_of(model), *map(_nodes_in, graphs))
    constants = (node.output() for node in nodes if node.kind() == "prim::Constant")
    return (constant.toIValue() for constant in constants if constant.type().kind() == "IntType")


def _hidden_action(node: Any) -> str | None:
    if node.kind() == "prim::tolist":
        return "calls tolist()"
    if node.kind() == "aten::save":
        return "calls torch.save()"
    is_text_of_a_tensor = node.kind() in _MAKE_TEXT and any("Tensor" in str(given.type()) for given in node.inputs())
    return "turns a tensor into text" if is_text_of_a_tensor and not _is_only_shown(node) else None


def _is_only_shown(node: Any) -> bool:
    """Whether the text that the node makes ends up in nothing but messages."""
    users = (use.user for use in node.output().uses())
    return all(
        user.kind() in _ONLY_SHOW_TEXT or (user.kind() in (*_MAKE_TEXT, "aten::add") and _is_only_shown(user))
        for user in users
    )


def _nodes_of(model: nn.Module, methods: Iterable[str] = ()) -> Iterator[Any]:
    """Yields the nodes of these methods in each scripted module, or else of all that were compiled."""
    for script in (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)):
        for compiled in (getattr(script, name, None) for name in methods or script_methods(script)):
            if graph := getattr(compiled, "inlined_graph", None):
                yield from _nodes_in(graph)


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        forked = [node.g("Subgraph")] if node.hasAttribute("Subgraph") else []
        for inner in (*node.blocks(), *forked):
            yield from _nodes_in(inner)
