"""The YAML front end: text, then a document, then checked entries, then the layer list.

In go the bytes of a file. Out comes a `SpecFile`, with its network and what it expects of itself.
"""

from rfcli.frontends.spec.reader import SpecFile, read_spec
from rfcli.frontends.spec.writer import spec_text
