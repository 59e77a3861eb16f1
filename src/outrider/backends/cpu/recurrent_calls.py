"""Records the calls of a recurrent layer."""

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.kernels.delta_rule import arranged_taps, scratch_floats
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.cpu.tape import Rows, Tape
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.models.ops import DeltaRule

# The least work that is worth handing to another core.
_HEAD_GRAIN = 64


class RecurrentCalls:
    def __init__(self, tape: Tape, batch: CpuBatchTables, memory: StateMemory) -> None:
        self._tape = tape
        self._batch = batch
        self._memory = memory

    def gated_delta_rule(
        self, x: Rows, forgetting: Rows, writing: Rows, rule: DeltaRule, weights: PackedWeights
    ) -> Rows:
        batch, memory, kv = self._batch, self._memory, self._memory.format
        batch.needs.add(rule)
        inputs: dict[str, Argument] = {
            "page_tables": batch.page_tables,
            "pool": memory.pages_of(rule),
            "key_heads": rule.key_heads,
            "value_heads": rule.value_heads,
            "key_size": rule.key_size,
            "value_size": rule.value_size,
        }
        self._tape.record(
            f"store_inputs_{kv.name}",
            Work(batch.rows.count, 2 * rule.key_heads + rule.value_heads + 1, _HEAD_GRAIN),
            x=x,
            forgetting=forgetting,
            writing=writing,
            decay=weights.vector(rule.decay, rule.value_heads),
            forgetting_bias=weights.vector(rule.forgetting_bias, rule.value_heads),
            rows=batch.rows.count,
            row_table=batch.row_table,
            **inputs,
        )
        out = Rows.new("gated_delta_rule", batch.rows, rule.value_heads * rule.value_size)
        taps = weights.vector(rule.convolution, rule.convolution.size)
        self._tape.record(
            f"gated_delta_rule_{kv.name}",
            Work(batch.segments, rule.value_heads),
            segment_table=batch.segment_table,
            save_table=batch.save_table,
            checkpoints=memory.checkpoints_of(rule),
            taps=arranged_taps(kv.isa, rule, taps),
            length=rule.length,
            tiled=rule.tiled,
            out=out,
            scratch=self._tape.scratch(scratch_floats(kv.isa, rule)),
            **inputs,
        )
        return out
