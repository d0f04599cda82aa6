"""Finds how long a stream can run: its tables of positions end, and a cache that grows must have a limit."""

from bisect import bisect_left
from collections.abc import Callable

from rfcli.errors import RfcliError
from rfcli.model.operators import without_autograd
from rfcli.stream.live.engine import Generated
from rfcli.stream.live.evaluation import Evaluation
from rfcli.stream.live.nodes import Graph, Pad, Recurrence
from rfcli.stream.live.spans import Span

_ENDLESS = 1 << 24
"""A table has fewer rows than this."""
_USUAL_KEYS = 1024
"""Unless its user says otherwise, attention to all the past keeps this many keys."""


def longest_input(generated: Generated, asked: int | None, tested: int, is_taken: Callable[[int], bool]) -> int | None:
    """Returns the stream's `max_length`; None if it can run for ever.

    `asked` is the user's limit, and `tested` the longest input that the gate has seen.
    """
    graph, period = generated.graph, generated.offline.period
    limit = graph.longest
    if not _has_positions_for(graph, _ENDLESS):
        periods = bisect_left(range(1, _ENDLESS), True, key=lambda periods: not _has_positions_for(graph, periods))
        limit = min(periods * period, limit or periods * period)
    rates = [node.keys.rate for node in graph.attending_to_all]
    if limit and asked and asked > limit:
        raise RfcliError(f"{generated.offline.loaded_model.name} has positions for only {limit:,} steps, not {asked:,}")
    if rates and not asked:
        asked = tested = max(tested // period * period, _USUAL_KEYS // max(rates) * period, 8 * generated.hop)
    if any(isinstance(node, Recurrence) and node.counts_turns for node in graph.nodes):
        asked = asked or tested
    # The comparison goes past the shorter thresholds, and so shows whether they matter.
    untested = [length for length in graph.thresholds if length >= tested]
    if not (longest := min(filter(None, [limit, asked, *untested]), default=None)):
        return None
    if longest > max(tested, _USUAL_KEYS * period):
        return longest
    lengths = range(generated.recorded, longest + 1, generated.cycle)
    if lengths and not is_taken(lengths[-1]):  # The model may have a limit that no table shows.
        return lengths[bisect_left(lengths, True, key=lambda length: not is_taken(length)) - 1]
    return longest


def _has_positions_for(graph: Graph, periods: int) -> bool:
    """Whether all that depends only on positions can be computed at the end of an input this long."""
    evaluation = Evaluation()
    for node in graph.nodes:
        if node.type.times and not (node.flows or node.is_variable or isinstance(node, Pad)):
            last = [Span(length - 1, length) for time in node.type.times if (length := time.length(periods))]
            corners = [last, [last[0], Span(0, 1)]] if len(last) == 2 else [last]
            try:
                with without_autograd():
                    for spans in (spans for spans in corners if len(spans) == len(node.type.times)):
                        evaluation.read(node, tuple(spans))
            except (IndexError, RuntimeError):
                return False
    return True
