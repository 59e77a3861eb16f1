"""Which of a model's state lies where, on every back end."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from outrider.models.ops import DeltaRule, State, reach_of


class StateBytes(NamedTuple):
    """The memory of one of each."""

    page: int
    window_page: int
    snapshot: int


def by_pool(state: Collection[State]) -> tuple[list[State], list[State]]:
    """What lies in the pages that are kept, and what in the recent ones."""
    kept = [each for each in state if reach_of(each) is None]
    return kept, [each for each in state if reach_of(each) is not None]


def rules_in(state: Iterable[State]) -> list[DeltaRule]:
    """What has snapshots too."""
    return [each for each in state if isinstance(each, DeltaRule)]


def longest_reach(state: Iterable[State]) -> int | None:
    """None if nothing lies in the recent pages."""
    return max((reach for reach in map(reach_of, state) if reach is not None), default=None)
