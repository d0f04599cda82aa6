"""Chooses the chunks and prompts that a stream is tested with, and cuts the signal into them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rfcli.model.chunks import spans_of
from rfcli.network import Layer, Network, Role
from rfcli.stream.plan import Cache, StreamPlan

STRETCH = 8
"""The number of chunks in a row that keep their size when the others are merged."""
_SEVERAL = 5
_UNEVEN = (3, 1, 7, 2, 1, 5, 4)
"""Chunk sizes, in hops: `_SEVERAL` is one constant size, and `_UNEVEN` a cycle of mixed sizes."""
_ROUNDS = 4
"""The cycle of chunk sizes repeats at least this often after the caches are full."""
_SELECTING_ROLES = (Role.POOL, Role.STATISTIC, Role.ROUTING, Role.ATTENTION, Role.PRODUCT)


@dataclass(frozen=True)
class Caches:
    """What the plan's caches say about how to call a stream. Without a plan, nothing is assumed."""

    any_attention: bool = False
    only_attention: bool = False
    only_growing: bool = False
    always_read: bool = False
    """Whether a lost step shows at any border between chunks. In a max-pool it shows only if it is the largest."""

    @classmethod
    def of(cls, network: Network, plan: StreamPlan | None) -> "Caches":
        if plan is None:
            return cls()
        layers = {index: network.layers[index] for index in plan.per_hop}
        has_softmax = any(layer.role == Role.ATTENTION for layer in layers.values())

        def is_attention(cache: Cache) -> bool:
            role = layers[cache.layer].role  # A product over a window, without a softmax, is a convolution.
            return role == Role.ATTENTION or (role == Role.PRODUCT and (has_softmax or cache.kind == "growing"))

        attention, cached = list(map(is_attention, plan.caches)), {cache.layer for cache in plan.caches}
        mixing = (layer for index, layer in layers.items() if index in cached or len(layer.edges) > 1)
        return cls(
            any_attention=any(attention),
            only_attention=any(attention) and all(attention),
            only_growing={cache.kind for cache in plan.caches} == {"growing"},
            always_read=not any(map(_selects, mixing)),
        )


def _selects(layer: Layer) -> bool:
    return layer.role in _SELECTING_ROLES or layer.type in ("maximum", "minimum")


@dataclass(frozen=True)
class Chunks:
    """The chunks that a stream is to be tested with. All lengths are in input samples."""

    hop: int
    reach: int
    """The receptive field and the latency together."""
    caches: Caches
    chunk: int | None
    """The chunk size, if the user or the model states it."""
    prompt: int | None
    """The prompt's length, if the user states it."""

    @property
    def cuts(self) -> list[tuple[int, ...]]:
        """The chunk sizes of each run that has no prompt, the shortest first."""
        if self.chunk or self.prompt:
            return [(self.chunk or self.hop,)]
        return [tuple(n * self.hop for n in hops) for hops in ((1,), (_SEVERAL,), _UNEVEN)]

    @property
    def stated_prompt(self) -> int:
        """The stated prompt's length; 0 if there is none, or if it is no longer than the chunks after it."""
        return self.prompt if self.prompt and self.prompt > self.cuts[0][0] else 0

    @property
    def least_length(self) -> int:
        """The length of a signal that fills the caches, goes through each size, and then reads the caches out."""
        return self.stated_prompt + 2 * self.reach + _ROUNDS * max(map(sum, self.cuts))

    def end_before(self, sample: int) -> int:
        """Returns the last position up to this one that ends a chunk of each constant size, and so enters a cache."""
        size = max(sizes[0] for sizes in self.cuts if len(sizes) == 1)
        return sample // size * size - 1 if sample >= size else sample

    def prompts(self, longest: int) -> list[int]:
        """Returns the prompts' lengths: the stated one, or for attention in single hops, a long and a short one."""
        if self.prompt:
            return [self.stated_prompt] if self.stated_prompt else []
        if not self.caches.any_attention or self.cuts[0] != (self.hop,):
            return []
        short, long = _SEVERAL * self.hop, longest // self.hop * self.hop
        return [long, short] if long > short else [short]


def spans_after(prompt: int, sizes: Sequence[int], length: int, overlap: int) -> list[range]:
    """Splits a signal into a prompt, unless that is 0, and then chunks that cycle through `sizes`.

    >>> spans_after(5, [2], length=10, overlap=0)
    [range(0, 5), range(5, 7), range(7, 9)]
    """
    if not prompt:
        return spans_of(sizes, length, overlap)
    start = prompt - overlap
    rest = spans_of(sizes, length - start, overlap)
    return [range(prompt), *(range(start + span.start, start + span.stop) for span in rest)]


def merged(spans: Sequence[range], samples: Sequence[int]) -> Iterator[range]:
    """Keeps the chunks around each of these samples, and merges those in between into long ones.

    >>> [len(span) for span in merged(spans_of([1], 100, 0), [0, 50])]
    [1, 1, 1, 1, 42, 1, 1, 1, 1, 1, 1, 1, 1, 46]
    """
    centres = [sum(span.stop <= sample for span in spans) for sample in samples]
    kept = {centre + offset for centre in centres for offset in range(-STRETCH // 2, STRETCH // 2)}
    for is_kept, group in groupby(range(len(spans)), key=kept.__contains__):
        neighbours = [spans[index] for index in group]
        if is_kept:
            yield from neighbours
        else:
            yield range(neighbours[0].start, neighbours[-1].stop)
