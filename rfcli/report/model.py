"""Everything that one run found out about one target."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rfcli.analysis import Analysis, Field
from rfcli.network import Network
from rfcli.network.counts import total
from rfcli.rules import Finding, Findings, Gate


@dataclass(frozen=True)
class View:
    """Which rows a table has. By default, the layers that shape the field."""

    every_layer: bool = False
    depth: int | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """Tuples hold one value per axis, for the first reported layer. `to_dict()` has all the rest."""

    analysis: Analysis
    gate: Gate
    judged: Findings
    object_size: int | None = None

    @property
    def network(self) -> Network:
        return self.analysis.network

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.judged.kept

    @property
    def passed(self) -> bool:
        if any(finding.severity == "error" for finding in self.findings):
            return False
        # Passing takes proof of causality, or findings that account for the lack of it.
        return self.judged.excuse_a_leak or not (self.gate.enforced and self.gate.causal) or bool(self.within_budget)

    @property
    def within_budget(self) -> bool | None:
        return self._all_causal(self.gate.max_lookahead)

    @property
    def causal(self) -> bool | None:
        """Of all the reported layers. None without a time axis, and where it is unknown."""
        return self._all_causal(0)

    def _all_causal(self, budget: int) -> bool | None:
        each = [self.analysis.is_causal(end.layer, budget) for end in self.analysis.reported]
        return False if False in each else None if None in each else True

    @property
    def _fields(self) -> tuple[Field, ...]:
        return self.analysis.fields[self.analysis.reported[0].layer]

    @property
    def rf(self) -> tuple[int | None, ...]:
        return tuple(field.rf for field in self._fields)

    @property
    def jump(self) -> tuple[Fraction | None, ...]:
        return tuple(field.jump for field in self._fields)

    @property
    def holes(self) -> tuple[int | None, ...]:
        return tuple(field.holes for field in self._fields)

    @property
    def reach(self) -> tuple[str, ...]:
        return tuple(str(field.reach) for field in self._fields)

    @property
    def lookahead(self) -> int | None:
        return self.analysis.lookahead(self.analysis.reported[0].layer)

    @property
    def macs(self) -> int | None:
        return total(*(layer.macs for layer in self.network.layers))

    def __bool__(self) -> bool:
        return self.passed

    # The forms import this module, so these import them late.

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        from rfcli.report.data import to_dict

        return to_dict(self)

    def __repr__(self) -> str:
        from rfcli.report.terminal import as_text

        return as_text(self)

    def _repr_markdown_(self) -> str:
        from rfcli.report.markdown import to_markdown

        return to_markdown(self, View())
