"""Puts the question of --padded to both witnesses in one scenario."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rfcli.analysis import Answer, Breach
from rfcli.analysis.questions import Padded
from rfcli.frontends.pytorch.trace import TaintTrace, layer_at
from rfcli.gate.scenarios import Planned
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.network.taint import NONE, Taint
from rfcli.probe.padded_rows import Deviation, PaddedCall, has_open_padding
from rfcli.scenario import Padding

_SHORTEST = 4
"""A shorter row would be left with a single real step."""


def padded_scenarios(
    loaded_model: LoadedModel, planned: Sequence[Planned], question: Padded, declared_tokens: Collection[int]
) -> list[Planned]:
    """Pads the rows of each scenario. Most get a full row too, since many models expect one."""
    side = Padding.LEFT if question.side == "left" else Padding.RIGHT
    tokens = [plan.scenario.padding_token for plan in planned if plan.scenario.is_padded]
    token = min(tokens, key=lambda token: token not in declared_tokens, default=0)
    rows = None if loaded_model.rows is None else max(2, loaded_model.rows)
    plain = [plan for plan in planned if plan.scenario.padding is Padding.NONE]
    scenarios = [
        replace(
            plan, scenario=replace(plan.scenario, rows=plan.scenario.rows or rows, padding=side, padding_token=token)
        )
        for plan in plain
        if (plan.scenario.length or _SHORTEST) >= _SHORTEST
    ]
    first = scenarios[0].scenario
    single = [Planned(replace(first, rows=1))] if rows else []
    others = [replace(first, rows=3)] if rows else []
    others += [replace(first, padding=Padding.UNSORTED)] if rows and side is Padding.RIGHT else []
    return [*single, scenarios[0], *map(Planned, others), *scenarios[1:]]


def padding_taints(call: PaddedCall, loaded_model: LoadedModel) -> list[Taint]:
    inputs = enumerate(loaded_model.inputs)
    return [Taint(index, call.padding_of(given)) for index, given in inputs if has_open_padding(loaded_model, given)]


def padded_answer(
    question: Padded,
    call: PaddedCall,
    loaded_model: LoadedModel,
    names: Mapping[HookPoint, str],
    traces: Iterable[TaintTrace],
) -> Answer:
    scenario = loaded_model.scenario
    if deviation := call.deviation() if question.is_about_values else call.read_padding():
        return Answer(question, scenario, _breach(deviation, names, loaded_model))
    for trace in () if question.is_about_values else traces:
        for hook_point, end in trace.ends.items():
            reads = (np.broadcast_to(reads.highest, end.shape) for reads in end.reads.values() if reads)
            if any((read[region] > NONE).any() for read in reads for _, region in call.regions(hook_point)):
                doubt = f"the trace gives only a bound here, by which {names[hook_point]} may read the padding"
                return Answer(question, scenario, doubt=f"{doubt}; but in the running model it does not move")
    return Answer(question, scenario)


def _breach(deviation: Deviation, names: Mapping[HookPoint, str], loaded_model: LoadedModel) -> Breach:
    culprit = deviation.culprit
    layer = layer_at(culprit.module, culprit.path, culprit.turn, culprit.name, culprit.place) if culprit else None
    output = names[deviation.hook_point]
    return Breach(output, deviation.real, None, grid=(loaded_model.length,), layer=layer, change=deviation.change)
