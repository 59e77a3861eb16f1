"""The memory of the whole KV cache: pages, window pages and state checkpoints."""

from collections.abc import Collection

import numpy as np

from outrider.backends.cpu.kernels.delta_rule import state_floats
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.backends.cpu.kv_pool import KvPool, page_bytes
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.models.ops import DeltaRule, State, reach_of
from outrider.system.arrays import FloatArray, advise, reserve


def state_bytes(kv: KvFormat, state: Collection[State]) -> StateBytes:
    kept, windowed = by_pool(state)
    floats = sum(state_floats(kv.isa, rule) for rule in rules_in(state))
    return StateBytes(page_bytes(kv, kept), page_bytes(kv, windowed) if windowed else 0, 4 * floats)


class StateMemory:
    """A model's pools, which become resident as they are written. A checkpoint is a row."""

    def __init__(self, kv: KvFormat, state: Collection[State], capacity: Capacity) -> None:
        kept, windowed = by_pool(state)
        self.format = kv
        self.kept = KvPool(kv, kept, capacity.pages)
        self.windowed = KvPool(kv, windowed, capacity.window_pages)
        self._offsets: dict[DeltaRule, int] = {}
        floats = 0
        for rule in rules_in(state):
            self._offsets[rule] = floats
            floats += state_floats(kv.isa, rule)
        memory = reserve(4 * capacity.state_checkpoints * floats)
        advise(memory, "MADV_HUGEPAGE")
        numbers = np.frombuffer(memory, np.float32, capacity.state_checkpoints * floats)
        self.state_checkpoints = numbers.reshape(capacity.state_checkpoints, floats)

    def pool_of(self, state: State) -> KvPool:
        return self.kept if reach_of(state) is None else self.windowed

    def checkpoints_of(self, rule: DeltaRule) -> FloatArray:
        return self.state_checkpoints[:, self._offsets[rule] :]
