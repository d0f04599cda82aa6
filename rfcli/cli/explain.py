"""`rfcli explain`: what a rule finds, and why."""

from typing import Annotated

import typer

from rfcli.report.explain import explanation, overview
from rfcli.rules import rule_named


def command(
    rule: Annotated[str | None, typer.Argument(metavar="RULE", help="Without it, list the rules.")] = None,
) -> None:
    """Say what a rule finds and why, with an example."""
    print(explanation(rule_named(rule)) if rule else overview())
