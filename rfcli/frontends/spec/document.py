"""Reads YAML into plain data with line numbers.

Scalars stay text, so that the schema decides what they mean: YAML itself reads `010` as 8 and `no` as false.
"""

from dataclasses import dataclass
from itertools import pairwise

import yaml

from rfcli.errors import Place, RfcliError
from rfcli.frontends.spec.limits import MAX_BYTES, MAX_NESTING
from rfcli.frontends.spec.thousands import thousands_error, with_leading_zero

_LONGEST_ECHO = 60
_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class YamlNode:
    value: "str | list[YamlNode] | dict[str, YamlNode] | None"
    line: int
    """The node's line; for a mapping's value, the line of its key."""
    span: tuple[int, int] = (0, 0)
    """The start and end offsets of the value in the text."""

    def __repr__(self) -> str:
        if isinstance(self.value, list | dict):
            return "a list" if isinstance(self.value, list) else "a mapping"
        if self.value is None:
            return "nothing"
        return repr(self.value[:_LONGEST_ECHO]) + "..." * (len(self.value) > _LONGEST_ECHO)

    def in_full(self) -> str:
        """Like `repr`, but spells out a short list."""
        if isinstance(self.value, list) and len(self.value) <= 6:
            return "[" + ", ".join(p.value[:20] if isinstance(p.value, str) else repr(p) for p in self.value) + "]"
        return repr(self)

    def as_typed(self) -> str:
        """Returns a scalar, or a list's scalars with a space after only those commas that have one in the text."""
        if not isinstance(self.value, list):
            return self.value if isinstance(self.value, str) else repr(self)
        commas = ("," if left.span[1] + 1 == right.span[0] else ", " for left, right in pairwise(self.value))
        words = (part.value if isinstance(part.value, str) else str(None) for part in self.value)
        return "".join(comma + word for comma, word in zip(("", *commas), words))


def read_document(content: bytes, file: str) -> YamlNode:
    if len(content) > MAX_BYTES:
        raise RfcliError(f"the spec is larger than the limit of {MAX_BYTES >> 20} MiB", Place(file))
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, file) from None
    except yaml.reader.ReaderError as error:
        problem = f"not UTF-8 text ({error.reason} at position {error.position}); save it as UTF-8"
        raise RfcliError(problem, Place(file)) from None
    except RecursionError:
        raise RfcliError(f"nested more than {MAX_NESTING} levels deep", Place(file)) from None
    if root is None:
        raise RfcliError("the spec is empty; it needs a list of layers", Place(file, 1))
    return _Converter(file).convert(root)


def _syntax_error(error: yaml.MarkedYAMLError, file: str) -> RfcliError:
    problem = " ".join(filter(None, [error.context, error.problem]))
    mark = error.problem_mark or error.context_mark
    read = (mark.buffer or "")[: mark.pointer].splitlines()[-2:] if mark else []
    if any("\xa0" in line for line in read):
        problem = "a no-break space here or on the line before; YAML takes only plain spaces"
    elif "'`'" in problem:
        problem = "a backtick; take out the ``` lines of a Markdown block"
    elif "'\\t'" in problem:
        problem = "a tab; YAML takes only spaces here"
    elif error.context_mark and error.problem_mark and error.context_mark.line != error.problem_mark.line:
        problem = f"{error.problem} ({error.context} on line {error.context_mark.line + 1})"
    return RfcliError(f"broken YAML: {problem}", Place(file, mark.line + 1 if mark else None))


def _end(node: yaml.Node) -> int:
    """Returns the offset where a node's text ends. A block list's own end mark is at the next key, past comments."""
    while isinstance(node, yaml.SequenceNode) and not node.flow_style:
        node = node.value[-1]
    return int(node.end_mark.index)


class _Converter:
    def __init__(self, file: str) -> None:
        self.file = file
        # An alias shares its anchor's node, so converting each node once keeps aliases cheap.
        self.done: dict[yaml.Node, YamlNode] = {}
        self.open: list[yaml.Node] = []

    def convert(self, node: yaml.Node) -> YamlNode:
        if node in self.done:
            return self.done[node]
        if node in self.open:
            raise self._error("an alias refers to the anchor that contains it", node)
        if len(self.open) > MAX_NESTING:
            raise self._error(f"nested more than {MAX_NESTING} levels deep", node)
        self.open.append(node)
        self.done[node] = YamlNode(self._value(node), node.start_mark.line + 1, (node.start_mark.index, _end(node)))
        self.open.pop()
        if isinstance(node, yaml.SequenceNode) and (number := with_leading_zero(self.done[node].as_typed())):
            raise thousands_error(number, Place(self.file, node.start_mark.line + 1))
        return self.done[node]

    def _value(self, node: yaml.Node) -> str | list[YamlNode] | dict[str, YamlNode] | None:
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item) for item in node.value]
        return None if node.tag == _NULL else str(node.value).strip()

    def _mapping(self, node: yaml.MappingNode) -> dict[str, YamlNode]:
        inherited: dict[str, YamlNode] = {}
        nodes: dict[str, YamlNode] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error("a key must be a word, not a list or a mapping", key)
            converted = self.convert(value)
            if key.tag == _MERGE:
                for parent in converted.value if isinstance(converted.value, list) else [converted]:
                    if not isinstance(parent.value, dict):
                        raise self._error(f"`<<` merges a mapping, got {parent!r}", key)
                    inherited = parent.value | inherited
                continue
            word = key.value.strip().lower()
            if word in nodes:
                raise self._error(f"repeated key {key.value!r}, first on line {nodes[word].line}", key)
            nodes[word] = YamlNode(converted.value, key.start_mark.line + 1, converted.span)
        return inherited | nodes

    def _error(self, message: str, node: yaml.Node) -> RfcliError:
        return RfcliError(message, Place(self.file, node.start_mark.line + 1))
