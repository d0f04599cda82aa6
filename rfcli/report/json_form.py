"""What every JSON result shares."""

from typing import Any

SCHEMA = 1
Json = dict[str, Any]
