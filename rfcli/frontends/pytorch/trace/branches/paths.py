"""Runs every path through the branches that depend on the input, and finds the conditions that change the result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from rfcli.frontends.pytorch.trace.branches.conditions import COUNTS, About, Answers, BranchCondition, Forcing
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.model.places import Site

T = TypeVar("T")
_SPARE_ITERATIONS = 16
"""A forced loop counts as endless after twice the iterations of the real loop, plus this many."""
_MOST_PATHS = 64
"""Enough for six independent conditions. With more paths, all conditions count as changing the result."""


@dataclass(frozen=True)
class BranchPath(Generic[T]):
    """One run of the model: the outcomes of its branch conditions, and its result."""

    asked: Mapping[Site, BranchCondition]
    result: T | None
    """None if the model raised."""
    is_refusal: bool = False
    """The model raised on purpose. Any other error may be caused only by a forced outcome."""
    outputs: Mapping[str, Fingerprint] = field(default_factory=dict)
    """The fingerprints of the outputs, and of each value that has left PyTorch."""
    routed: int = 0
    """How many operators ran on routed rows."""
    skips_at: frozenset[Site] = frozenset()
    """The sites at which the other outcome skips some of the work on routed rows."""

    @property
    def answers(self) -> dict[Site, bool]:
        """The outcome of each condition that is not incidental; True for one that had both outcomes."""
        return {site: max(asked.answers) for site, asked in self.asked.items() if asked.about is not About.INCIDENTAL}


Run = Callable[[Forcing], BranchPath[T]]


def common_path(first: BranchPath[T], forced: Answers, run: Run[T]) -> BranchPath[T] | set[Site]:
    """Returns a path whose result all the other paths share; or else the sites of the conditions that change it."""
    paths, iteration_limits, guards = list[BranchPath[T]](), dict[Site, int](), set[Site]()
    pending: list[tuple[Answers, Site | None]] = [(forced, None)]
    for _ in range(_MOST_PATHS):
        given, flipped = pending.pop(0)
        path = first if flipped is None else run(Forcing(given, iteration_limits))
        iteration_limits |= {
            site: 2 * asked.turns + _SPARE_ITERATIONS for site, asked in path.asked.items() if site not in given
        }
        guards |= {site for site, asked in path.asked.items() if asked.about is About.EMPTINESS}
        mixed = next((site for site in path.answers if len(path.asked[site].answers) > 1), None)
        if mixed is not None:
            pending += [({**given, mixed: answer}, mixed) for answer in (True, False)]
            continue
        if path.result is not None:
            for other in (other for other in paths if _output_hashes(other) != _output_hashes(path)):
                if guards.isdisjoint(_differing_sites(path, other)):
                    return set(_differing_sites(path, other)[:1])
            paths.append(path)
        elif not path.is_refusal:
            return set(path.answers) if flipped is None else {flipped}
        pending += _alternatives(path, given)
        if not pending:
            return _path_with_all_experts(paths, forced, run) if paths else set(first.answers)
    return set(iteration_limits)


def _alternatives(path: BranchPath[T], given: Answers) -> Iterator[tuple[Answers, Site]]:
    """Yields, for each unforced condition, outcomes that follow the path up to it and then take the other branch."""
    so_far = dict(given)
    for site, answer in path.answers.items():
        if site not in given:
            yield so_far | {site: not answer}, site
            so_far[site] = answer


def _differing_sites(path: BranchPath[T], other: BranchPath[T]) -> list[Site]:
    """Returns the sites at which two paths have different outcomes."""
    return [site for site, answer in path.answers.items() if other.answers.get(site, answer) != answer]


def _output_hashes(path: BranchPath[T], *, lenient: bool = False) -> dict[str, int]:
    return {name: fingerprint.lenient if lenient else fingerprint.strict for name, fingerprint in path.outputs.items()}


def _path_with_all_experts(paths: list[BranchPath[T]], forced: Answers, run: Run[T]) -> BranchPath[T] | set[Site]:
    """Returns the path that runs every expert, if the others only skip empty experts; else the sites at fault."""
    full = max(paths, key=lambda path: path.routed)
    skipping = {
        sites[0] for path in paths if path.routed < full.routed and len(sites := _differing_sites(full, path)) == 1
    }
    # Skipping all experts may leave later layers no signal, so the even and the odd ones are skipped in separate runs.
    looped = {site for site in skipping if site != COUNTS and full.asked[site].turns > 1}
    for site in looped:
        answers, iterations = {**forced, **full.answers}, full.asked[site].turns
        for half in (run(Forcing(answers, {site: iterations}, (site, parity))) for parity in (0, 1)):
            if (
                _output_hashes(half, lenient=True) != _output_hashes(full, lenient=True)
                or half.asked[site].turns != iterations
            ):
                return {site}
    for path in (path for path in paths if _output_hashes(path, lenient=True) != _output_hashes(full, lenient=True)):
        if looped.isdisjoint(_differing_sites(full, path)):
            return set(_differing_sites(full, path)[:1])
    return replace(full, skips_at=frozenset(skipping))
