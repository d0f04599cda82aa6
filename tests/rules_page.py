"""Writes docs/rules.md from the records of the rules."""

import textwrap

from rfcli.report.explain import example_command
from rfcli.rules import RULES


def rules_page():
    lines = [
        "# Rules",
        "",
        "`rfcli explain RULE` prints each of these. `make docs` writes this page from the same records.",
        "",
    ]
    lines += ["| Rule | Severity | Runs |", "|---|---|---|"]
    lines += [f"| [{rule.name}](#{rule.name}) | {rule.severity} | {rule.when} |" for rule in RULES]
    for rule in RULES:
        lines += ["", f"## {rule.name}", "", textwrap.fill(f"{rule.what} {rule.why}", 110, break_on_hyphens=False)]
        for lead, code in (
            (f"`{example_command(rule)}` reports this:", rule.example.failing),
            ("Fixed:", rule.example.fixed),
        ):
            lines += ["", lead, "", f"```{rule.example.language}", code, "```"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(rules_page(), end="")
