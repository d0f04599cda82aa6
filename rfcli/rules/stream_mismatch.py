"""The rule for a streaming model that differs from the offline one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rfcli.analysis import Analysis, Mismatch, StreamCheck, StreamRun
from rfcli.errors import listing
from rfcli.network import Network
from rfcli.rules.phrases import length_on, unit_of
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule
from rfcli.units import counted

if TYPE_CHECKING:
    from rfcli.stream.plan import Cache

_MOST_CACHES = 6


def chunks_text(network: Network, run: StreamRun) -> str:
    """Describes the chunk sizes of a run, as in "chunks of 160 samples"."""
    time = network.time_axis or 0
    if len(run.sizes) == 1:
        prompt = f" after a prompt of {run.prompt}" * bool(run.prompt)
        return f"chunks of {length_on(network, time, run.sizes[0])}{prompt}"
    return f"uneven chunks of {min(run.sizes)} to {counted(max(run.sizes), unit_of(network, time))}"


def _mismatches(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    check, network = analysis.evidence.stream, analysis.network
    if not (check and (run := check.failed) and (mismatch := run.mismatch)):
        return
    unit, span = unit_of(network, network.time_axis or 0), mismatch.samples
    samples = f"{unit}s {span[0]} to {span[-1]}" if len(span) > 1 else f"{unit} {span[0]}"
    message = f"with {counted(run.rows, 'row')} in the batch, " if run.rows else ""
    message += f"in {chunks_text(network, run)}, {check.name} first differs in chunk {mismatch.chunk} ({samples})"
    if mismatch.problem:
        message += f": {mismatch.problem}"
    else:
        message += (
            f", at output {mismatch.output}. It is off by up to {mismatch.size:.3g}, "
            f"in outputs of up to {mismatch.scale:.3g}"
        )
        message += f", with its delay of {counted(run.delay, 'output')} taken off" * bool(run.delay)
    if mismatch.module:
        message += f". The first module that differs is {mismatch.module}"
    end = network.group_outputs.get(mismatch.module or "", analysis.reported[0].layer)
    caches, help = _advice(analysis, mismatch, end)
    if not run.rows:
        help = _advice_on_prompts(check, run, help)
    yield Fault(caches[-1].layer if caches else end, message, Fix(help))


def _advice_on_prompts(check: StreamCheck, failed: StreamRun, help: str) -> str:
    """Adapts the advice if the same steps are right without a prompt, or if only longer later chunks are wrong."""
    if failed.prompt and check.runs[0].agrees:
        return (
            "mask the prompt as the offline model does, and leave the caches and positions as its single steps would. "
            "If the model never gets a prompt, give --prompt 1"
        )
    if not failed.prompt and any(run.prompt and run.agrees for run in check.runs):
        return f"{help}. If it only gets a prompt and then single steps, give --chunk {check.runs[0].sizes[0]}"
    return help


def _advice(analysis: Analysis, found: Mismatch, end: int) -> tuple[list["Cache"], str]:
    """Returns the caches needed between the last modules that agree and the layer `end`, and advice about them."""
    from rfcli.stream.plan import Obstacle, plan_of

    network, plan = analysis.network, plan_of(analysis)
    if isinstance(plan, Obstacle):
        return [], f"the offline model has no plan to stream by: {network.layers[plan.layer].name} {plan.reason}"
    agreeing_layers = {network.group_outputs.get(name) for name in found.agreeing} - {end}
    suspects = {end}
    for index in reversed(network.feeding([end])):
        suspects |= {edge.source for edge in network.layers[index].edges if index in suspects} - agreeing_layers
    caches = [cache for cache in plan.caches if cache.layer in suspects]
    if found.dies_out:
        recovery = f"the two agree from output {found.dies_out} on, which is later than any window needs to fill"
        return (
            caches,
            f"{recovery}. Start each state as the offline model does, and keep a delay's first outputs out of it",
        )
    if not caches:
        return [], "by the plan nothing has to be kept there, so look for other work, other weights or a lost position"
    kept = [f"{network.layers[cache.layer].name} keeps {_kept(network, cache)}" for cache in caches[-_MOST_CACHES:]]
    more = f". `rfcli stream` lists {len(caches) - _MOST_CACHES} more" * (len(caches) > _MOST_CACHES)
    return caches, f"by the plan, from one chunk to the next {listing(kept)}{more}"


def _kept(network: Network, cache: "Cache") -> str:
    if cache.steps is None:
        return "its state" if cache.kind == "state" else "all the past"
    steps = counted(cache.steps, "step")
    return (
        f"{steps} of {network.layers[cache.source].name}, as a delay"
        if cache.kind == "delay"
        else f"{steps} of its input"
    )


_PAIR = """import torch


class Net(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 3)

    def forward(self, x):
        return super().forward(torch.nn.functional.pad(x, (2, 0)))


class Live(Net):
    def forward(self, x, past):
        x = torch.cat([past, x], 2)
        return torch.nn.Conv1d.forward(self, x), {kept}"""

STREAM_MISMATCH = Rule(
    "stream-mismatch",
    "error",
    when="with --against",
    what="The streaming version of a model gives other outputs than the offline one.",
    why="The model that ships is then not the one that was trained and scored. Most often a cache is too short, "
    "or a state is dropped between chunks.",
    example=Example(
        failing=_PAIR.format(kept="past"),
        fixed=_PAIR.format(kept="x[..., -2:]"),
        options="--against net.py:Live --state 1,1,2",
        language="python",
    ),
    applies=lambda gate: gate.streams,
    find=_mismatches,
)
