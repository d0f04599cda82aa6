"""The rules for attention, as one operator or written out. Its own weights show which keys each query reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import gcd, inf

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.stream.live.evaluation import Evaluation
from rfcli.stream.live.nodes import Attention, Blockwise, Node, Read, Started
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.rules.building import NO_RULE
from rfcli.stream.live.rules.positions import of_positions
from rfcli.stream.live.rules.stepwise import with_own_caches
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks, Span, Spans, TensorType, Time

_FARTHEST = 1 << 14
"""The position at which a window is looked for. One that is wider than half of that counts as all the past."""
_QUERIES = 32
_NEGLIGIBLE = 1e-30
"""Weights that end below this have faded out, and are not masked."""
_SOFTENING = 0.0105
"""Scores are scaled by this, so that a fill of −10⁴ still gives a weight of 0, and a smaller penalty does not."""
Weights = Callable[[Evaluation, Spans], Tensor]
"""Returns a matrix of queries by keys that is zero where a query does not read a key."""


def _started(keys: Time, operation: Operation, along: int = 1) -> Read:
    return Read(Started.of(keys, operation.type.device, operation.origin), along=(along,))


def _masked(tensor: Tensor, started: Tensor, dim: int, fill: float) -> Tensor:
    """Fills the keys that lie before the start of the stream."""
    if not started.numel():
        return tensor
    return torch.where(started.reshape(-1, *[1] * (tensor.dim() - 1 - dim)), tensor, tensor.new_full((), fill))


def _by_key(node: Node, key_dim: int) -> Read:
    """Reads a node at the keys along one dimension, and at the queries along any other that is time."""
    return Read(node, along=tuple(int(time.dim == key_dim % len(node.type.shape)) for time in node.type.times))


def _as_matrix(read: Read, evaluation: Evaluation, spans: Spans) -> Tensor:
    """Returns a source with all other dimensions in the first, then the queries, then the keys."""
    tensor, dims = evaluation.read(read.source, read.spans(spans)), [time.dim for time in read.source.type.times]
    return tensor.movedim(dims, [index - 2 for index in read.along]).reshape(-1, *(span.size for span in spans))


@rule("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax")
def softmax(operation: Operation) -> Node | None:
    source, type = operation.args["self"], operation.type
    if len(type.times) != 2 or not operation.runs_along("self", operation.args["dim"]):
        return None
    dim, normalised = operation.args["dim"] % len(type.shape), operation.function()
    keys = [time.dim for time in type.times].index(dim)

    def function(steps: Sequence[int], scores: Tensor, started: Tensor) -> Tensor:
        return normalised(steps, _masked(scores, started, dim, -inf))

    reads = Read(source), _started(type.times[keys], operation, keys)
    return Blockwise(type, operation.origin, reads, function=function)


@rule("matmul", "bmm", "mm", "sum", "amax", "max")
def sum_over_keys(operation: Operation) -> Node | None:
    operands = operation.operands
    square = [operand for operand in operands if len(operand.type.times) == 2]
    if len(square) != 1 or len(operation.type.times) != 1 or operation.results[0].index:
        return None
    if "dim" in operation.args:
        dims = operation.args["dim"] if isinstance(operation.args["dim"], list) else [operation.args["dim"]]
        key_dims = [next(dim for dim in dims if operation.runs_along("self", dim))]
    else:
        key_dims = [-1, -2]
    reads, which = [_by_key(*pair) for pair in zip(operands, key_dims)], operands.index(square[0])
    if len(operands) != len(key_dims) or sorted(reads[which].along) != [0, 1]:
        raise operation.refusal(NO_RULE)
    keys, summed = square[0].type.times[reads[which].along.index(1)], operation.function()
    neutral = -inf if "max" in operation.name else 0

    def function(steps: Sequence[int], *tensors: Tensor) -> Tensor:
        *given, started = tensors
        given[which] = _masked(given[which], started, keys.dim, neutral)
        return summed(steps, *given)

    def weights(evaluation: Evaluation, spans: Spans) -> Tensor:
        matrix = _as_matrix(reads[which], evaluation, spans)
        return ((matrix * _SOFTENING).softmax(-1) if neutral else matrix.abs()).amax(0)

    return _attention(operation, (*reads, _started(keys, operation)), function, keys, weights)


@rule("scaled_dot_product_attention")
def fused_attention(operation: Operation) -> Node | None:
    args = operation.args
    if not (operation.runs_along("query", -2) and operation.runs_along("key", -2)):
        return None
    if args["dropout_p"] or (args["is_causal"] and args["attn_mask"] is not None):
        raise operation.refusal(NO_RULE)
    queries, keys = args["query"].type.time, args["key"].type.time
    if args["is_causal"]:
        type = TensorType((1, 1), torch.bool, operation.type.device, (replace(queries, dim=0), replace(keys, dim=1)))
        mask = of_positions(type, operation.origin, lambda rows, columns: columns <= rows[:, None])
    elif args["attn_mask"] is None or len(operation.node(args["attn_mask"]).type.times) != 2:
        raise operation.refusal("lets each step read all the others")
    else:
        mask = args["attn_mask"]
    key, value = (_before_repeating(args[name]) for name in ("key", "value"))
    key, value = (key, value) if key.type.shape[:-2] == value.type.shape[:-2] else (args["key"], args["value"])
    is_causal, scale = args["is_causal"] and queries.rate == keys.rate, operation.fixed(args["scale"])

    def function(steps: Sequence[int], q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, started: Tensor) -> Tensor:
        mask = None if is_causal and steps[0] == 1 else allowed  # The keys of one query end at that query.
        if started.numel() and (mask is None or mask.dtype == torch.bool):
            mask = started[None] if mask is None else mask & started
        elif mask is not None:
            mask = _masked(mask, started, mask.dim() - 1, -inf)
        is_grouped = k.dim() > 3 and k.shape[-3] < q.shape[-3]
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=is_grouped)

    def weights(evaluation: Evaluation, spans: Spans) -> Tensor:
        matrix = _as_matrix(Read(mask), evaluation, spans)
        return (
            matrix.any(0).float() if matrix.dtype == torch.bool else (matrix.float() * _SOFTENING).softmax(-1).amax(0)
        )

    reads = Read(args["query"]), Read(key, along=(1,)), Read(value, along=(1,)), Read(mask), _started(keys, operation)
    return _attention(operation, reads, function, keys, weights)


def _before_repeating(heads: Node) -> Node:
    """Returns keys or values as they were before each head was repeated for a group of queries, so less is kept."""
    chain = [heads]
    while len(chain) < 4 and isinstance(chain[-1], Blockwise) and len(chain[-1].reads) == 1:
        chain.append(chain[-1].reads[0].source)
    names = [node.origin.operator for node in chain[:3]]
    if len(chain) < 4 or names != ["reshape", "expand", "unsqueeze"] or len(heads.type.shape) != 4:
        return heads
    rows, groups, _, *rest = chain[1].type.shape
    return chain[3] if chain[3].type.shape == (rows, groups, *rest) and heads.type.shape[2:] == tuple(rest) else heads


def _attention(
    operation: Operation, reads: tuple[Read, ...], function: Callable[..., Tensor], keys: Time, weights: Weights
) -> Node:
    timed = [time for read in reads for time in read.source.type.times]
    if any(time.outer > 1 for time in timed):
        raise operation.refusal(NO_RULE)
    band, reads_all_past = _band(operation, keys, weights)
    node = Attention(
        operation.type, operation.origin, reads, function=function, keys=keys, band=band, reads_all_past=reads_all_past
    )
    with_own_caches(node)
    if reads_all_past and not any(key.is_stored for key in node.sources[1]):
        raise operation.refusal(NO_RULE)
    return node


class _Probe(Evaluation):
    """Computes the inside of attention at any positions, with stand-ins for all that is variable."""

    def __init__(self, flags: Callable[[list[int]], Tensor]) -> None:
        super().__init__()
        self._flags, self.has_flags, self.has_further_input = flags, False, False

    def read(self, node: Node, spans: Spans) -> Tensor:
        type, sources = node.type, [read.source for read in node.reads]
        shape, is_inside = type.sized(*(span.size for span in spans)), len(type.times) == 2
        if not (node.flows or node.is_variable):
            return super().read(node, spans)
        compares = any(source.type.dtype != torch.bool for source in sources)
        if type.dtype == torch.bool and (compares or not is_inside):
            self.has_flags = True
            return self._flags(shape).to(type.device)
        if is_inside:
            return super().read(node, spans)
        self.has_further_input |= not type.times
        value = torch.full((), 0.1 if type.dtype.is_floating_point else 1, dtype=type.dtype, device=type.device)
        return value.expand(shape)

    def _computed(self, node: Node, spans: Spans) -> Tensor:
        if isinstance(node, Blockwise) and node.origin.operator in ("softmax", "safe_softmax", "exp"):
            scores, *others = (self.read(read.source, read.spans(spans)) for read in node.reads)
            return node.function([span.size for span in spans], scores * _SOFTENING, *others)
        return super()._computed(node, spans)


def _most_weights(weights: Weights, spans: Spans) -> tuple[Tensor, bool]:
    """Returns weights that are zero only where no input opens the mask, and whether a further input shapes them."""
    probe = _Probe(lambda shape: torch.ones(shape, dtype=torch.bool))
    matrix, generator = weights(probe, spans).float(), torch.Generator().manual_seed(0)
    for share in (0, 0.5) if probe.has_flags else ():
        flags = partial(lambda share, shape: torch.rand(shape, generator=generator) < share, share)
        matrix = torch.fmax(matrix, weights(_Probe(flags), spans).float())
    return matrix, probe.has_further_input


def _far_weights(operation: Operation, keys: Time, weights: Weights) -> tuple[int, Tensor, bool]:
    """Returns the position of some late queries, as late as the model's tables allow, and their `_most_weights`."""
    rate, periods = operation.type.time.rate, max(8, _FARTHEST // keys.rate)
    while True:
        queries = Span(periods * rate, (periods + max(2, min(_QUERIES // rate, periods // 4))) * rate)
        try:
            return queries.start, *_most_weights(weights, (queries, Span(0, (periods + periods // 2 + 2) * keys.rate)))
        except (IndexError, RuntimeError):
            if (periods := periods // 2) < 2:
                raise operation.refusal("has too short a table of positions to show which keys it reads") from None


def _band(operation: Operation, keys: Time, weights: Weights) -> tuple[Blocks, bool]:
    """Returns the keys that the queries read, and whether they go back to the start."""
    first, matrix, is_conditioned = _far_weights(operation, keys, weights)
    rate, is_read = operation.type.time.rate, matrix > 0
    rows = is_read.any(1).nonzero()[:, 0]
    if not len(rows) or is_read[:, -1].any():
        raise operation.refusal("reads keys that lie any distance ahead")
    oldest, newest = is_read[rows].byte().argmax(1), matrix.shape[1] - 1 - is_read[rows].flip(1).byte().argmax(1)
    has_faded = bool((matrix[rows, oldest].float() < _NEGLIGIBLE).any())
    reads_all_past = has_faded or is_conditioned or 2 * int(oldest.min()) < int(newest.min())
    # Queries that all wait equally long can be answered one by one. Otherwise a whole period's are answered at once.
    for blocks in (gcd(rate, keys.rate), 1):
        outputs, inputs = rate // blocks, keys.rate // blocks
        start = (first + rows) // outputs * inputs
        if len((newest - start)[(first + rows) % outputs == outputs - 1].unique()) <= 1:
            break
    before = 0 if reads_all_past else int((start - oldest).max())
    return Blocks(outputs, inputs, before + int((newest - start).max()) + 1, before), reads_all_past
