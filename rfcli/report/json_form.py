"""The schema version and the type that all JSON results share."""

from typing import Any

SCHEMA = 1
Json = dict[str, Any]
