"""Entries that join other entries. The builder expands them."""

from typing import Annotated, Literal

from pydantic import Field

from rfcli.frontends.spec.entries.entry import Entry
from rfcli.frontends.spec.schema import Layers
from rfcli.frontends.spec.values import Count, Names, Word


class Merge(Entry):
    names = "add concat mul"
    synonyms = {"cat": "concat"}
    source: Names = Field(alias="from")


class Repeat(Entry):
    repeat: Count
    layers: Annotated[Layers, Field(min_length=1)]


class Residual(Entry):
    residual: Annotated[Layers, Field(min_length=1)]
    shortcut: Layers = Field(default_factory=list)


class Branches(Entry):
    branches: Annotated[list[Layers], Field(min_length=1)]
    merge: Word[Literal["concat", "add", "mul"]] = "concat"
