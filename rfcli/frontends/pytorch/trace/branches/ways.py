"""Runs a model every way that its truth values allow, and finds those that decide something."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rfcli.frontends.pytorch.harness.places import Site
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.frontends.pytorch.trace.branches.questions import About, Answers, Forcing, Question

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

    @property
    def answers(self) -> dict[Site, bool]:
        return {site: max(own.answers) for site, own in self.asked.items() if own.about is not About.PADDING}


Run = Callable[[Forcing], Way[T]]


def settled(first: Way[T], forced: Answers, run: Run[T]) -> Way[T] | set[Site]:
    """Gives the way that stands for all, or else the sites whose answer matters."""
    ways, turns = list[Way[T]](), dict[Site, int]()
    pending: list[tuple[Answers, Site | None]] = [(forced, None)]
    skipping = _Skipping(run, forced)
    for _ in range(_MOST_WAYS):
        given, flipped = pending.pop(0)
        way = first if flipped is None else run(Forcing(given, turns))
        turns |= {site: 2 * own.turns + 16 for site, own in way.asked.items() if site not in given}
        mixed = next((site for site in way.answers if len(way.asked[site].answers) > 1), None)
        if mixed is not None:
            pending += [({**given, mixed: answer}, mixed) for answer in (True, False)]
            continue
        if way.result is not None:
            if differing := next(filter(None, (_differences(way, other, skipping) for other in ways)), None):
                return differing
            ways.append(way)
        elif not way.is_refusal:
            return set(way.answers) if flipped is None else {flipped}
        pending += _turnings(way, given)
        if not pending:
            return max(ways, key=lambda own: own.routed) if ways else set(first.answers)
    return set(turns)


def _turnings(way: Way[T], given: Answers) -> Iterator[tuple[Answers, Site]]:
    """Gives the answers that follow this way up to a site, and there turn off it."""
    so_far = dict(given)
    for site, answer in way.answers.items():
        if site not in given:
            yield so_far | {site: not answer}, site
            so_far[site] = answer


class _Skipping(Generic[T]):
    """Tests the sites at which a model skips an expert that has no rows."""

    def __init__(self, run: Run[T], forced: Answers) -> None:
        self._run, self._forced, self._known = run, forced, dict[Site, bool]()

    def is_harmless(self, site: Site, full: Way[T]) -> bool:
        """Whether skipping every other expert leaves out only the work on those. To skip all may leave no signal."""
        if site not in self._known:
            answers, turns = {**self._forced, **full.answers}, {site: 2 * full.asked[site].turns}
            halves = (self._run(Forcing(answers, turns, (site, parity))) for parity in (0, 1))
            self._known[site] = all(
                _work(own, lenient=True) == _work(full, lenient=True)
                and own.asked[site].turns == full.asked[site].turns
                for own in halves
            )
        return self._known[site]


def _work(way: Way[T], *, lenient: bool) -> dict[str, int]:
    return {name: own.lenient if lenient else own.strict for name, own in way.outputs.items()}


def _differences(way: Way[T], other: Way[T], skipping: _Skipping[T]) -> set[Site]:
    """Gives the first site at which two ways part, if they do different work."""
    parting = [site for site, answer in way.answers.items() if other.answers.get(site, answer) != answer]
    guards = [site for site in parting if way.asked[site].about is other.asked[site].about is About.EMPTINESS]
    full, sparse = sorted((way, other), key=lambda own: -own.routed)
    if full.routed > sparse.routed and (looped := [site for site in guards if site and full.asked[site].turns > 1]):
        # Ways that part elsewhere too are held against those that part only there.
        return set() if parting[1:] or skipping.is_harmless(looped[0], full) else set(parting)
    return set() if _work(way, lenient=bool(guards)) == _work(other, lenient=bool(guards)) else set(parting[:1])
