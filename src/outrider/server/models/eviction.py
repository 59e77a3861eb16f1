"""Decides which waiting models can load now, and which loaded ones must leave for them."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar


class Sized(Protocol):
    @property
    def memory(self) -> int: ...


Model = TypeVar("Model", bound=Sized)


class Limits(NamedTuple):
    memory: int
    models: int | None = None

    def allow(self, *models: Sized) -> bool:
        is_few = self.models is None or len(models) <= self.models
        return is_few and sum(model.memory for model in models) <= self.memory


class Moves(NamedTuple, Generic[Model]):
    starting: list[Model]
    leaving: list[Model]


def plan_moves(
    limits: Limits,
    waiting: Sequence[Model],
    loaded: Sequence[Model],
    loading: Sequence[Model],
    unloading: Sequence[Model],
) -> Moves[Model]:
    """Serve the `waiting` in order. The first of the `loaded` is the first to leave.

    A model may pass one that has waited longer, but never takes the room that is due to that one.
    """
    moves, staying, due = Moves[Model]([], []), list(loaded), list(loading)
    for model in waiting:
        due.append(model)
        if not limits.allow(*due):
            continue
        kept: list[Model] = []
        for each in reversed(staying):
            (kept if limits.allow(*due, *kept, each) else moves.leaving).append(each)
        staying = kept[::-1]
        if limits.allow(*loaded, *loading, *unloading, *moves.starting, model):
            moves.starting.append(model)
    return moves
