"""A rule's record as text: for `rfcli explain`, and as docs/rules.md."""

import textwrap

from rfcli.rules import RULES, Rule


def _command(rule: Rule) -> str:
    target = "net.yaml" if rule.example.language == "yaml" else "net.py:Net"
    return f"rfcli check {target} {rule.example.options}".rstrip()


def explanation(rule: Rule) -> str:
    paragraphs = [
        f"{rule.name}: {rule.severity}, {rule.when}",
        *(textwrap.fill(text, 79) for text in (rule.what, rule.why)),
    ]
    paragraphs += [f"`{_command(rule)}` reports this:", textwrap.indent(rule.example.failing, "    ")]
    return "\n\n".join([*paragraphs, "but not this:", textwrap.indent(rule.example.fixed, "    ")])


def overview() -> str:
    width = max(len(rule.name) for rule in RULES)
    return "\n".join(f"{rule.name:{width}}  {rule.severity:7}  {rule.when}" for rule in RULES)


def rules_page() -> str:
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
        for lead, code in ((f"`{_command(rule)}` reports this:", rule.example.failing), ("Fixed:", rule.example.fixed)):
            lines += ["", lead, "", f"```{rule.example.language}", code, "```"]
    return "\n".join(lines) + "\n"
