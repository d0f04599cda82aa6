"""A rule's record as text, for `rfcli explain`."""

import textwrap

from rfcli.rules import RULES, Rule


def example_command(rule: Rule) -> str:
    target = "net.yaml" if rule.example.language == "yaml" else "net.py:Net"
    return f"rfcli check {target} {rule.example.options}".rstrip()


def explanation(rule: Rule) -> str:
    paragraphs = [
        f"{rule.name}: {rule.severity}, {rule.when}",
        *(textwrap.fill(text, 79) for text in (rule.what, rule.why)),
    ]
    paragraphs += [f"`{example_command(rule)}` reports this:", textwrap.indent(rule.example.failing, "    ")]
    return "\n\n".join([*paragraphs, "but not this:", textwrap.indent(rule.example.fixed, "    ")])


def overview() -> str:
    width = max(len(rule.name) for rule in RULES)
    return "\n".join(f"{rule.name:{width}}  {rule.severity:7}  {rule.when}" for rule in RULES)
