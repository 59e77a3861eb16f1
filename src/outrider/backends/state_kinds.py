"""Which of a model's state lies where, on every back end."""

from collections.abc import Collection, Iterable

from outrider.core.ops import DeltaRule, State, reach_of


def by_pool(state: Collection[State]) -> tuple[list[State], list[State]]:
    """What lies in the pages that are kept, and what in the recent ones."""
    kept = [each for each in state if reach_of(each) is None]
    return kept, [each for each in state if reach_of(each) is not None]


def rules_in(state: Iterable[State]) -> list[DeltaRule]:
    """What has snapshots too."""
    return [each for each in state if isinstance(each, DeltaRule)]
