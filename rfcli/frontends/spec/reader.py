"""Reads a spec, and remembers which entry made each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import yaml

from rfcli.expectations import Expectations
from rfcli.frontends.spec.build import build_network
from rfcli.frontends.spec.document import read_document
from rfcli.frontends.spec.items import LayerOrigin, Spec
from rfcli.frontends.spec.parse import parse_spec
from rfcli.network import Network


@dataclass(frozen=True)
class SpecFile:
    """A spec's source, its validated entries, and the network built from them."""

    file: str
    content: bytes
    parsed: Spec
    network: Network
    origins: Sequence[LayerOrigin]
    """The origin of each layer, in the order of the layers."""

    @property
    def expected(self) -> Expectations:
        return self.parsed.expected

    @property
    def encoding(self) -> str:
        return yaml.SafeLoader(self.content).encoding or "utf-8"

    @property
    def text(self) -> str:
        return self.content.decode(self.encoding)


def read_spec(content: bytes, file: str) -> SpecFile:
    parsed = parse_spec(read_document(content, file), file)
    return SpecFile(file, content, parsed, *build_network(parsed, PurePath(file).stem))
