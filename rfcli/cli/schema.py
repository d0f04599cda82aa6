"""`rfcli schema`: the spec format, for editors."""

import json


def command() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from rfcli.frontends.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))
