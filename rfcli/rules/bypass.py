"""The rule for paths around the layer of --from."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.network import INPUT, Bypass
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule


def bypass_text(bypass: Bypass, start: str) -> str:
    source, when = bypass.source.known_as, f" {bypass.when}".rstrip()
    if bypass.doubt:
        return f"it is unknown whether {source} bypasses {start}{when}: {bypass.doubt}"
    return f"{source} reaches {bypass.reader or 'the output'}{when} by a path that bypasses {start}"


def _bypasses(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    if start := analysis.network.start:
        for bypass in start.bypasses:
            accept = f"--ignore bypass:{bypass.source.known_as}"
            fix = Fix(f"give --from a layer that every path passes, or accept this one with {accept}")
            message = f"{bypass_text(bypass, start.name)}. That path is neither measured nor judged"
            yield Fault(INPUT, message, fix, elsewhere=bypass.source)


_SPEC = """check: {{from: {}}}
layers:
  - {{name: encoder, kernel: 3, padding: same}}
  - residual: [{{name: inner, kernel: 3, padding: causal}}, {{kernel: 3, padding: causal}}]"""
BYPASS = Rule(
    "bypass",
    "error",
    when="with --from",
    what="A skip connection or a further input reaches the output without passing the layer of --from.",
    why="The figures and the verdict cover only what comes from that layer. The other path may read the future.",
    example=Example(failing=_SPEC.format("inner"), fixed=_SPEC.format("encoder")),
    applies=lambda gate: True,
    find=_bypasses,
)
