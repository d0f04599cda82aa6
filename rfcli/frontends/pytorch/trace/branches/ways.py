"""Runs a model every way that its truth values allow, and finds those that decide something."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.frontends.pytorch.trace.branches.questions import COUNTS, About, Answers, Forcing, Question
from rfcli.model.places import Site

T = TypeVar("T")
_MOST_WAYS = 64


@dataclass(frozen=True)
class Way(Generic[T]):
    asked: Mapping[Site, Question]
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


Run = Callable[[Forcing], Way[T]]


def settled(first: Way[T], forced: Answers, run: Run[T]) -> Way[T] | set[Site]:
    """Gives the way that stands for all, or else the sites whose answer matters."""
    ways, turns, guards = list[Way[T]](), dict[Site, int](), set[Site]()
    pending: list[tuple[Answers, Site | None]] = [(forced, None)]
    for _ in range(_MOST_WAYS):
        given, flipped = pending.pop(0)
        way = first if flipped is None else run(Forcing(given, turns))
        turns |= {site: 2 * asked.turns + 16 for site, asked in way.asked.items() if site not in given}
        guards |= {site for site, asked in way.asked.items() if asked.about is About.EMPTINESS}
        mixed = next((site for site in way.answers if len(way.asked[site].answers) > 1), None)
        if mixed is not None:
            pending += [({**given, mixed: answer}, mixed) for answer in (True, False)]
            continue
        if way.result is not None:
            for other in (other for other in ways if _work(other) != _work(way)):
                if guards.isdisjoint(_parting(way, other)):
                    return set(_parting(way, other)[:1])
            ways.append(way)
        elif not way.is_refusal:
            return set(way.answers) if flipped is None else {flipped}
        pending += _turnings(way, given)
        if not pending:
            return _fullest(ways, forced, run) if ways else set(first.answers)
    return set(turns)


def _turnings(way: Way[T], given: Answers) -> Iterator[tuple[Answers, Site]]:
    """Gives the answers that follow this way up to a site, and there turn off it."""
    so_far = dict(given)
    for site, answer in way.answers.items():
        if site not in given:
            yield so_far | {site: not answer}, site
            so_far[site] = answer


def _parting(way: Way[T], other: Way[T]) -> list[Site]:
    return [site for site, answer in way.answers.items() if other.answers.get(site, answer) != answer]


def _work(way: Way[T], *, lenient: bool = False) -> dict[str, int]:
    return {name: fingerprint.lenient if lenient else fingerprint.strict for name, fingerprint in way.outputs.items()}


def _fullest(ways: list[Way[T]], forced: Answers, run: Run[T]) -> Way[T] | set[Site]:
    """Gives the way that runs every expert, if the others only leave out work on rows that are not there."""
    full = max(ways, key=lambda way: way.routed)
    skipping = {sites[0] for way in ways if way.routed < full.routed and len(sites := _parting(full, way)) == 1}
    # To skip all the experts may leave later layers no signal, so every other one is skipped in their place.
    looped = {site for site in skipping if site != COUNTS and full.asked[site].turns > 1}
    for site in looped:
        answers, turns = {**forced, **full.answers}, full.asked[site].turns
        for half in (run(Forcing(answers, {site: turns}, (site, parity))) for parity in (0, 1)):
            if _work(half, lenient=True) != _work(full, lenient=True) or half.asked[site].turns != turns:
                return {site}
    for way in (way for way in ways if _work(way, lenient=True) != _work(full, lenient=True)):
        if looped.isdisjoint(_parting(full, way)):
            return set(_parting(full, way)[:1])
    return replace(full, skips_at=frozenset(skipping))
