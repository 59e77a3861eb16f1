"""Keys, values and memos on a device. A position's place in them is its *slot*."""

from collections.abc import Collection, Iterable

import torch

from outrider.core.batch import PAGE_TOKENS
from outrider.core.ops import Memo, Rotation, State


def page_bytes(state: Iterable[State], dtype: torch.dtype) -> int:
    return PAGE_TOKENS * sum(_slot(each, dtype).nbytes for each in state)


class Pages:
    """There is one more page than was asked for, in which the rows that pad a batch do no harm."""

    def __init__(
        self, state: Collection[State], count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spare, self.dtype = count, dtype
        slots = (count + 1) * PAGE_TOKENS
        shapes = {each: _slot(each, dtype) for each in state}
        self.of = {
            each: torch.empty(slots, *slot.shape, dtype=slot.dtype, device=device)
            for each, slot in shapes.items()
        }

    def copy(self, source: int, destination: int) -> None:
        if source != destination:
            for slots in self.of.values():
                pages = slots.unflatten(0, (-1, PAGE_TOKENS))
                pages[destination] = pages[source]


def rotation_table(rotation: Rotation, positions: int) -> torch.Tensor:
    """By position, then cosine or sine, then frequency."""
    frequencies = torch.tensor(rotation.frequencies, dtype=torch.float32)
    # Angles are rounded as the models' makers round them. In doubles, the waves of those angles
    # come out the same however long the table is.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return (torch.stack([angles.cos(), angles.sin()], dim=1) * rotation.amplitude).float()


def _slot(state: State, dtype: torch.dtype) -> torch.Tensor:
    """Only its shape and type."""
    if isinstance(state, Memo):
        return torch.empty(state.width, dtype=torch.float32, device="meta")
    return torch.empty(2, state.kv_heads, state.head_size, dtype=dtype, device="meta")
