"""The YAML front end: text, then a document, then checked entries, then the layer list."""

from rfcli.spec.reading import SpecFile, read_spec
from rfcli.spec.writing import spec_text

__all__ = ["SpecFile", "read_spec", "spec_text"]
