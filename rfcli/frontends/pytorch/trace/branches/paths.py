"""Runs every path through the branches that depend on the input, and finds the conditions that change the result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from rfcli.frontends.pytorch.trace.branches.conditions import COUNTS, About, Answers, BranchCondition, Forcing
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.model.places import Site

T = TypeVar("T")
_SPARE_TURNS = 16
"""A forced loop may take twice the turns of the real one and so many more, before it counts as endless."""
_MOST_PATHS = 64
"""That is six independent conditions. With more, they all count as changing the result, which is unknown."""


@dataclass(frozen=True)
class BranchPath(Generic[T]):
    asked: Mapping[Site, BranchCondition]
    result: T | None
    """None if the model raised."""
    is_refusal: bool = False
    """It raised on purpose. Any other error may only come from an answer that the values do not bear out."""
    outputs: Mapping[str, Fingerprint] = field(default_factory=dict)
    """With each value that has left PyTorch."""
    routed: int = 0
    """How much work it has done on routed rows."""
    skips_at: frozenset[Site] = frozenset()
    """Where another answer leaves some of that work out."""

    @property
    def answers(self) -> dict[Site, bool]:
        return {site: max(asked.answers) for site, asked in self.asked.items() if asked.about is not About.INCIDENTAL}


Run = Callable[[Forcing], BranchPath[T]]


def settled(first: BranchPath[T], forced: Answers, run: Run[T]) -> BranchPath[T] | set[Site]:
    """Gives a path whose result all the others share; or else the conditions that change the result."""
    paths, turns, guards = list[BranchPath[T]](), dict[Site, int](), set[Site]()
    pending: list[tuple[Answers, Site | None]] = [(forced, None)]
    for _ in range(_MOST_PATHS):
        given, flipped = pending.pop(0)
        path = first if flipped is None else run(Forcing(given, turns))
        turns |= {site: 2 * asked.turns + _SPARE_TURNS for site, asked in path.asked.items() if site not in given}
        guards |= {site for site, asked in path.asked.items() if asked.about is About.EMPTINESS}
        mixed = next((site for site in path.answers if len(path.asked[site].answers) > 1), None)
        if mixed is not None:
            pending += [({**given, mixed: answer}, mixed) for answer in (True, False)]
            continue
        if path.result is not None:
            for other in (other for other in paths if _work(other) != _work(path)):
                if guards.isdisjoint(_parting(path, other)):
                    return set(_parting(path, other)[:1])
            paths.append(path)
        elif not path.is_refusal:
            return set(path.answers) if flipped is None else {flipped}
        pending += _turnings(path, given)
        if not pending:
            return _fullest(paths, forced, run) if paths else set(first.answers)
    return set(turns)


def _turnings(path: BranchPath[T], given: Answers) -> Iterator[tuple[Answers, Site]]:
    """Yields, for each condition on the path, the answers that follow it up to there and then take the other branch."""
    so_far = dict(given)
    for site, answer in path.answers.items():
        if site not in given:
            yield so_far | {site: not answer}, site
            so_far[site] = answer


def _parting(path: BranchPath[T], other: BranchPath[T]) -> list[Site]:
    return [site for site, answer in path.answers.items() if other.answers.get(site, answer) != answer]


def _work(path: BranchPath[T], *, lenient: bool = False) -> dict[str, int]:
    return {name: fingerprint.lenient if lenient else fingerprint.strict for name, fingerprint in path.outputs.items()}


def _fullest(paths: list[BranchPath[T]], forced: Answers, run: Run[T]) -> BranchPath[T] | set[Site]:
    """Gives the path that runs every expert, if the others only leave out work on rows that are not there."""
    full = max(paths, key=lambda path: path.routed)
    skipping = {sites[0] for path in paths if path.routed < full.routed and len(sites := _parting(full, path)) == 1}
    # To skip all the experts may leave later layers no signal, so every other one is skipped in their place.
    looped = {site for site in skipping if site != COUNTS and full.asked[site].turns > 1}
    for site in looped:
        answers, turns = {**forced, **full.answers}, full.asked[site].turns
        for half in (run(Forcing(answers, {site: turns}, (site, parity))) for parity in (0, 1)):
            if _work(half, lenient=True) != _work(full, lenient=True) or half.asked[site].turns != turns:
                return {site}
    for path in (path for path in paths if _work(path, lenient=True) != _work(full, lenient=True)):
        if looped.isdisjoint(_parting(full, path)):
            return set(_parting(full, path)[:1])
    return replace(full, skips_at=frozenset(skipping))
