"""The name, the modules and the source line that a file records for a node."""

import ast
import re
from contextlib import suppress
from itertools import accumulate

from onnx import NodeProto

from rfcli.errors import Place
from rfcli.model.foreign import Label
from rfcli.model.places import is_installed, shown


def label_of(node: NodeProto, file: str) -> Label:
    name, metadata = (
        node.name or next(filter(None, node.output), node.op_type),
        {entry.key: entry.value for entry in node.metadata_props},
    )
    return Label(
        name, _groups(name, metadata.get("pkg.torch.onnx.name_scopes")), _source(node, metadata) or Place(file)
    )


def _groups(name: str, scopes: str | None) -> tuple[str, ...]:
    """Returns the paths of a node's enclosing modules, from the exporter's scopes or else from the node's name."""
    with suppress(ValueError, SyntaxError, TypeError):
        if scopes:
            return tuple(dict.fromkeys(str(scope) for scope in ast.literal_eval(scopes)[:-1] if scope))
    paths = tuple(accumulate(name.split("/")[:-1], "{}/{}".format))
    return tuple(filter(None, paths))


def _source(node: NodeProto, facts: dict[str, str]) -> Place | None:
    """Picks the innermost line of the user's code from the stack that PyTorch's exporters record."""
    newer = re.findall(r'File "([^"]+)", line (\d+)', facts.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    older = re.findall(r"^(.+\.py)\((\d+)\): ", node.doc_string, re.MULTILINE)
    users_lines = (
        (file, line) for file, line in (*newer, *older) if not is_installed(file) and not file.startswith("<")
    )
    return next((Place(shown(file), int(line)) for file, line in users_lines), None)
