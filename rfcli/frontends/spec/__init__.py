"""The YAML front end: text, then a document, then checked entries, then the layer list."""

from rfcli.frontends.spec.reading import SpecFile, read_spec
from rfcli.frontends.spec.writing import spec_text
