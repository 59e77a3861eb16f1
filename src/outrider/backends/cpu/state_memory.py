"""All that sequences keep between passes: two pools of pages, and snapshots."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from outrider.backends.cpu.kernels.delta_rule import state_floats
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.backends.cpu.kv_pool import KvPool, page_bytes
from outrider.core.arrays import FloatArray, advise, reserve
from outrider.core.backend import Capacity
from outrider.core.ops import DeltaRule, State, reach_of


class StateBytes(NamedTuple):
    page: int
    recent_page: int
    snapshot: int

    @classmethod
    def of(cls, kv: KvFormat, state: Collection[State]) -> "StateBytes":
        kept, recent = _by_pool(state)
        floats = sum(state_floats(kv.isa, each) for each in recent if isinstance(each, DeltaRule))
        return cls(page_bytes(kv, kept), page_bytes(kv, recent) if recent else 0, 4 * floats)


class StateMemory:
    """`snapshots` is [slot, floats]. Like the pools, it becomes resident as it is written."""

    def __init__(self, kv: KvFormat, state: Collection[State], capacity: Capacity) -> None:
        kept, recent = _by_pool(state)
        self.format = kv
        self.kept = KvPool(kv, kept, capacity.pages)
        self.recent = KvPool(kv, recent, capacity.recent_pages)
        self._offsets: dict[DeltaRule, int] = {}
        floats = 0
        for rule in recent:
            if isinstance(rule, DeltaRule):
                self._offsets[rule] = floats
                floats += state_floats(kv.isa, rule)
        memory = reserve(4 * capacity.snapshots * floats)
        advise(memory, "MADV_HUGEPAGE")
        numbers = np.frombuffer(memory, np.float32, capacity.snapshots * floats)
        self.snapshots = numbers.reshape(capacity.snapshots, floats)

    def pool_of(self, state: State) -> KvPool:
        return self.kept if reach_of(state) is None else self.recent

    def snapshots_of(self, rule: DeltaRule) -> FloatArray:
        return self.snapshots[:, self._offsets[rule] :]


def _by_pool(state: Collection[State]) -> tuple[list[State], list[State]]:
    kept = [each for each in state if reach_of(each) is None]
    return kept, [each for each in state if reach_of(each) is not None]
