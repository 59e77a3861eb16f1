"""All that sequences keep between passes: two pools of pages, and snapshots."""

from collections.abc import Collection

import numpy as np

from outrider.backends.cpu.kernels.delta_rule import state_floats
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.backends.cpu.kv_pool import KvPool, page_bytes
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.core.arrays import FloatArray, advise, reserve
from outrider.core.backend import Capacity
from outrider.core.ops import DeltaRule, State, reach_of


def state_bytes(kv: KvFormat, state: Collection[State]) -> StateBytes:
    kept, recent = by_pool(state)
    floats = sum(state_floats(kv.isa, rule) for rule in rules_in(state))
    return StateBytes(page_bytes(kv, kept), page_bytes(kv, recent) if recent else 0, 4 * floats)


class StateMemory:
    """`snapshots` is [slot, floats]. Like the pools, it becomes resident as it is written."""

    def __init__(self, kv: KvFormat, state: Collection[State], capacity: Capacity) -> None:
        kept, recent = by_pool(state)
        self.format = kv
        self.kept = KvPool(kv, kept, capacity.pages)
        self.recent = KvPool(kv, recent, capacity.recent_pages)
        self._offsets: dict[DeltaRule, int] = {}
        floats = 0
        for rule in rules_in(state):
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
