"""The YAML front end: text, then a document, then checked entries, then the layer list."""

from pathlib import PurePath

from rfcli.network import Network
from rfcli.spec.build import build_network
from rfcli.spec.document import read_document
from rfcli.spec.parse import parse_spec


def read_spec(content: bytes | str, file: str) -> Network:
    return build_network(parse_spec(read_document(content, file), file), PurePath(file).stem)
