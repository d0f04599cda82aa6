"""The YAML front end: parses text into a document, validates its entries, and builds the layer list.

Takes the bytes of a file and returns a `SpecFile`, with the network and the checks that the spec asks for.
"""

from rfcli.frontends.spec.reader import SpecFile, read_spec
from rfcli.frontends.spec.writer import spec_text
