"""Sorts a model's state into the KV cache's pools, for every back end."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from outrider.models.specs import (
    AttentionSpec,
    DeltaRule,
    HiddenStateCache,
    LatentAttention,
    State,
    window_reach,
)


class StateBytes(NamedTuple):
    """The size of one page, one window page and one state checkpoint."""

    page: int
    window_page: int
    checkpoint: int


def by_pool(state: Collection[State]) -> tuple[list[State], list[State]]:
    """Split the state into what lies in ordinary pages and what lies in window pages."""
    kept = [each for each in state if window_reach(each) is None]
    return kept, [each for each in state if window_reach(each) is not None]


def rules_in(state: Iterable[State]) -> list[DeltaRule]:
    """Return the recurrent layers, which also have state checkpoints."""
    return [each for each in state if isinstance(each, DeltaRule)]


def allows_leaves(state: Iterable[State]) -> bool:
    """Say whether each token's state lies in a slot of its own, which only attention reads."""
    return all(
        isinstance(each, AttentionSpec | LatentAttention)
        or (isinstance(each, HiddenStateCache) and each.reach is None)
        for each in state
    )


def longest_reach(state: Iterable[State]) -> int | None:
    """Return how far back a row reads the window pages, or None if the model has none."""
    return max((reach for reach in map(window_reach, state) if reach is not None), default=None)
