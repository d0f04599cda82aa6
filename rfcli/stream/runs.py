"""Makes the runs of a comparison, each with as few calls as is safe."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from rfcli.analysis import Mismatch, StreamRun
from rfcli.errors import RfcliError
from rfcli.stream.chunk_sizes import STRETCH, Chunks, merged, spans_after
from rfcli.stream.comparison import Comparison
from rfcli.stream.feeder import Feeder
from rfcli.stream.state import keeps_only_the_signal
from rfcli.stream.streamer import Streamer


class Runs:
    """The runs of a streaming model against one comparison."""

    def __init__(self, comparison: Comparison, live: Streamer, chunks: Chunks, earlier: "Runs | None" = None) -> None:
        """With `earlier`, the runs at another batch size, only the last of those that agreed is repeated."""
        self.comparison, self.live, self.chunks, self._earlier = comparison, live, chunks, earlier
        self._made: list[StreamRun] = []

    @property
    def binding(self) -> tuple[StreamRun, ...]:
        """The runs that decide the verdict."""
        return tuple(run for run in self._made if not run.is_tolerated)

    @property
    def tolerated(self) -> tuple[StreamRun, ...]:
        return tuple(run for run in self._made if run.is_tolerated)

    @property
    def agreeing(self) -> list[StreamRun]:
        return [run for run in self._made if run.agrees]

    @property
    def raising(self) -> list[StreamRun]:
        return [run for run in self._made if run.refusal or (run.mismatch and run.mismatch.raises)]

    @property
    def has_difference(self) -> bool:
        """Whether a run has failed on its values."""
        return any(run.mismatch and not run.mismatch.problem for run in self.binding)

    def make(self) -> None:
        """Calls the stream in each way, up to the first that fails."""
        if self._earlier:
            last = self._earlier.agreeing[-1]
            self._add(StreamRun(last.sizes, prompt=last.prompt))
            return
        shortest, *longer = self.chunks.cuts
        self._add(StreamRun(shortest))
        for prompt in self.chunks.prompts(self.comparison.fed - self._settling):
            self._add(StreamRun(shortest, prompt=prompt))
        for sizes in longer:
            # Mixed sizes need a model that takes each of the constant ones.
            constant = [run for run in self._made if run.sizes in self.chunks.cuts and not run.prompt]
            if len(sizes) == 1 or all(run.agrees for run in constant):
                self._add(StreamRun(sizes))

    def raises_too(self, run: StreamRun) -> bool:
        """Whether the model raises here as well, up to the chunk on which it raised in another precision."""
        spans = spans_after(run.prompt, run.sizes, self.comparison.fed, self.live.overlap)
        return bool(self._feeder.run(self.comparison.signal, spans[: run.chunks]).raised)

    @property
    def _shortest(self) -> StreamRun:
        """The first run: the shortest chunks, with no prompt."""
        return (self._earlier or self)._made[0]

    @cached_property
    def is_time_invariant(self) -> bool:
        """Whether a fault at one border between chunks would show at any other."""
        if self._earlier:
            return self._earlier.is_time_invariant
        signals, size = (self.comparison.signal, self.comparison.other_signal), self.chunks.cuts[0][0]
        return self.chunks.caches.always_read and keeps_only_the_signal(self._feeder, signals, size)

    @cached_property
    def _feeder(self) -> Feeder:
        """The feeder with the first of the candidate states on which some first call works."""
        comparison, chunks = self.comparison, self.chunks
        feeders = [
            Feeder(self.live, comparison.loaded_model, state, len(comparison.outputs)) for state in self.live.states
        ]
        firsts = [[range(size)] for size in (*(sizes[0] for sizes in chunks.cuts), chunks.prompt) if size]
        for feeder in feeders if feeders[1:] else ():
            if any(feeder.run(comparison.signal, first).results for first in firsts):
                return feeder
        return feeders[0]

    @property
    def _settling(self) -> int:
        """The number of samples after a prompt within which all that it left in the caches shows."""
        return self.chunks.reach + self._shortest.behind + STRETCH * self._shortest.sizes[0]

    def _spans(self, way: StreamRun) -> list[range]:
        """Cuts the signal for a run. After a prompt it stops early, if the same steps have agreed to the end."""
        length = self.comparison.fed
        if way.prompt and not self.chunks.prompt and self._shortest.agrees:
            length = min(length, way.prompt + 2 * self._settling)
        return spans_after(way.prompt, way.sizes, length, self.live.overlap)

    def _add(self, way: StreamRun) -> None:
        """Makes a run, unless one has failed. Merged chunks can only pass it: a failure is repeated without them."""
        if any(run.mismatch and not run.is_tolerated for run in self._made):
            return
        spans = self._spans(way)
        quick = self._with_merged_chunks(way, spans) if self._may_merge(way) else None
        run = quick if quick and (not quick.mismatch or self._takes_only_a_prompt(quick)) else self._run(way, spans)
        if self._takes_only_a_prompt(run):
            run = replace(run, is_tolerated=True)
        elif run.mismatch and not run.mismatch.raises:
            run = self.comparison.with_first_module(self._feeder, run, spans)
        elif run.refusal and run.prompt and self.chunks.stated_prompt:
            raised = Mismatch(0, spans[0], 0, 0, 0, problem=f"it raises {run.refusal}", raises=True)
            run = replace(run, refusal=None, mismatch=raised)
        self._made.append(run)
        if quick and quick.mismatch and run.agrees:
            self._note_long_chunk(quick, quick.mismatch)

    def _run(self, way: StreamRun, spans: Sequence[range]) -> StreamRun:
        # An unmasked prompt must not pass for a warm-up that the same steps do not need without it.
        warm_ups = (self._shortest.warm_ups or [0] * len(self.comparison.outputs)) if way.prompt else None
        return self.comparison.run(self._feeder, way, spans, warm_ups)

    def _may_merge(self, way: StreamRun) -> bool:
        """Whether long chunks may stand in for most of a run's chunks.

        A cache that only grows takes every position of a long chunk as it takes those of a short one. Single steps
        often have code of their own, so they go through every position once.
        """
        if way.prompt or (self._earlier or self).tolerated:
            return False
        return (self.chunks.caches.only_growing and way.sizes != self.chunks.cuts[0]) or self.is_time_invariant

    def _with_merged_chunks(self, way: StreamRun, spans: Sequence[range]) -> StreamRun | None:
        """Makes a run that keeps its chunks only at the start, at the peak, and in the middle, with full caches."""
        fewer = list(merged(spans, (0, self.comparison.peak, self.comparison.fed // 2)))
        with suppress(RfcliError):  # For a long chunk, the model may return any shape.
            run = self._run(way, fewer)
            longest = max(map(len, fewer[: run.mismatch.chunk + 1 if run.mismatch else None]))
            return replace(run, longest=longest if longest > max(way.sizes) else 0)
        return None

    def _takes_only_a_prompt(self, run: StreamRun) -> bool:
        """Whether the run fails as a decoder's does that is written for a prompt and then single steps.

        Such a model is wrong from its second chunk on. One that gets further is meant to take these chunks.
        """
        prompts = [earlier for earlier in self._made if earlier.prompt == run.sizes[0] and earlier.agrees]
        is_second_chunk = run.mismatch is not None and run.mismatch.chunk == 1
        return self.chunks.caches.only_attention and bool(prompts) and is_second_chunk

    def _note_long_chunk(self, quick: StreamRun, mismatch: Mismatch) -> None:
        """Records that a merged chunk failed where the short ones agree, unless the user has stated the size."""
        if quick.longest and not (self.chunks.chunk or self.chunks.prompt):
            self._made.append(StreamRun((quick.longest,), quick.chunks, mismatch=mismatch, is_tolerated=True))
