"""Traces each of a model's several signals alone, for its own receptive field."""

from functools import partial

from rfcli.analysis import SignalFigures
from rfcli.gate.baseline import Baseline
from rfcli.gate.first_trace import baseline_of
from rfcli.gate.runs import Failure, attempted
from rfcli.model.signals import separated, with_first
from rfcli.model.stepwise import Stepwise


def baselines_by_signal(baseline: Baseline) -> dict[int, Baseline | Failure]:
    """Returns, for each input that is a signal, the baseline with only that one followed; nothing for a single one."""
    loaded_model, signals = baseline.trace.loaded_model, baseline.trace.network.signals
    if len(signals) < 2 or isinstance(loaded_model.model, Stepwise):
        return {}

    def alone(index: int) -> Baseline:
        if index == 0 and all(given.is_separate for other, given in signals.items() if other):
            return baseline
        return baseline_of(separated(with_first(loaded_model, index)), baseline.layer, has_roles=True)

    return {index: attempted(partial(alone, index)) for index in signals}


def figures_of(baseline: Baseline, by_signal: dict[int, Baseline | Failure]) -> tuple[SignalFigures, ...]:
    return tuple(
        SignalFigures(index, baseline.trace.network.inputs[index], alone.analysis)
        if isinstance(alone, Baseline)
        else SignalFigures(
            index, baseline.trace.network.inputs[index], None, None if alone.has_no_output else alone.reason
        )
        for index, alone in by_signal.items()
    )
