"""The YAML front end: text, then a document, then checked entries, then the layer list."""

from rfcli.frontends.spec.reader import SpecFile, read_spec
from rfcli.frontends.spec.writer import spec_text
