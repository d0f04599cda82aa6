"""`rfcli list`: the names of the stock models."""

from typing import Annotated

import typer

from rfcli.errors import RfcliError, suggest


def command(
    part: Annotated[str, typer.Argument(metavar="TEXT", help="Only the names that contain this.")] = "",
) -> None:
    """Show the names of the torchvision models."""
    from rfcli.model.zoo import model_names

    names = [name for name in model_names() if part.lower() in name]
    if not names:
        raise RfcliError(f"no model name contains {part!r}.{suggest(part, model_names())}")
    print("\n".join(names))
