"""Adds the common ops that use the KV cache to the CPU back end's `Ops`."""

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.kernels import attention, delta_rule
from outrider.backends.cpu.kernels.kv_cache import (
    BEFORE_ANCHOR,
    PAGE_TABLE,
    POSITION,
    SEGMENT_FIRST,
    SEGMENT_LAST,
    WINDOW_TABLE,
)
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.recorder import Recorder, Tensor
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.cpu.tape import Rows, Tape
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.models.specs import (
    AttentionSpec,
    DeltaRule,
    HiddenStateCache,
    Rope,
    SharedKvAttention,
    State,
    window_reach,
)
from outrider.system.arrays import FloatArray, ceil_div, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_HEAD_GRAIN = _ROW_GRAIN = 16
_RECURRENT_GRAIN = 64
_MERGE_GRAIN = 128
# With few KV heads the context is split, to give threads more to share. The number of splits
# decides the order of sums, so it may depend on the model and never on the machine.
_ATTENTION_ITEMS, MAX_SPLITS = 32, 4


class StatefulRecorder(Recorder):
    def __init__(
        self, tape: Tape, weights: PackedWeights, batch: CpuBatchTables, memory: StateMemory
    ) -> None:
        super().__init__(tape, weights, batch)
        self._memory = memory

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionSpec) -> Tensor:
        self.store(keys, values, layer)
        return self.attend_shared(queries, layer.over(layer), self._optional(layer.sinks))

    def store(self, keys: Tensor, values: Tensor, layer: AttentionSpec) -> None:
        batch, kv = self._batch, self._memory.format
        self._tape.record(
            f"store_kv_{kv.heads_name}",
            Work(batch.rows.count, layer.kv_heads, _HEAD_GRAIN),
            keys=self.computed(keys),
            values=self.computed(values),
            rows=batch.rows.count,
            scratch=self._tape.scratch(round_up(layer.head_size, BLOCK)),
            **self._heads(layer, layer.rope),
        )

    def attend_shared(
        self, queries: Tensor, shared_kv: SharedKvAttention, sinks: FloatArray | None = None
    ) -> Tensor:
        batch, kv, layer = self._batch, self._memory.format, shared_kv.kv_source
        horizon_word = POSITION if layer.causal else SEGMENT_LAST
        edge_word = SEGMENT_FIRST if layer.anchored else SEGMENT_LAST
        if shared_kv.anchored:
            batch.needs_anchor = True
            horizon_word = edge_word = BEFORE_ANCHOR
        splits = min(ceil_div(_ATTENTION_ITEMS, layer.kv_heads), MAX_SPLITS)
        softmax_floats = attention.SOFTMAX_HEADER + round_up(layer.head_size, BLOCK)
        softmaxes = Rows.new("attend", batch.rows, shared_kv.heads * splits * softmax_floats)
        group = shared_kv.heads // layer.kv_heads
        head_bytes = kv.head_bytes(layer.head_size)
        scratch = attention.scratch_floats(kv.isa, group, softmax_floats, head_bytes)
        self._tape.record(
            f"attend_{kv.heads_name}",
            Work(batch.spans, layer.kv_heads * splits),
            queries=self.computed(queries),
            scale=shared_kv.scale,
            softcap=layer.softcap,
            window=min(layer.window or batch.capacity.positions, batch.capacity.positions),
            edge_word=edge_word,
            first_seen=layer.first,
            horizon_word=horizon_word,
            anchored=shared_kv.anchored,
            spans=batch.spans,
            span_table=batch.span_table,
            kv_heads=layer.kv_heads,
            group=group,
            splits=splits,
            out=softmaxes,
            softmax_floats=softmax_floats,
            scratch=self._tape.scratch(scratch),
            **self._heads(layer, shared_kv.rope),
        )
        return self._merge(softmaxes, shared_kv.heads, layer.head_size, splits, horizon_word, sinks)

    def gated_delta_rule(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, rule: DeltaRule
    ) -> Tensor:
        batch, memory, kv = self._batch, self._memory, self._memory.format
        batch.use(rule)
        variant = kv.name if rule.lower_bound is None else f"kda_{kv.name}"
        inputs: dict[str, Argument] = {
            "page_tables": batch.page_tables,
            "pool": memory.pages_of(rule),
            "key_heads": rule.key_heads,
            "value_heads": rule.value_heads,
            "key_size": rule.key_size,
            "value_size": rule.value_size,
        }
        self._tape.record(
            f"store_inputs_{variant}",
            Work(batch.rows.count, 2 * rule.key_heads + rule.value_heads + 1, _RECURRENT_GRAIN),
            x=self.computed(x),
            forgetting=self.computed(forgetting),
            writing=self.computed(writing),
            decay=self.weights.vector(rule.decay, rule.value_heads),
            forgetting_bias=self.weights.vector(rule.forgetting_bias, forgetting.width + BLOCK),
            lower_bound=rule.lower_bound,
            rows=batch.rows.count,
            row_table=batch.row_table,
            **inputs,
        )
        out = Rows.new("gated_delta_rule", batch.rows, rule.value_heads * rule.value_size)
        taps = self.weights.vector(rule.convolution, rule.convolution.size)
        self._tape.record(
            f"gated_delta_rule_{variant}",
            Work(batch.segments, rule.value_heads),
            segment_table=batch.segment_table,
            save_table=batch.save_table,
            checkpoints=memory.checkpoints_of(rule),
            taps=delta_rule.arranged_taps(kv.isa, rule, taps),
            length=rule.length,
            tiled=rule.tiled,
            out=out,
            scratch=self._tape.scratch(delta_rule.scratch_floats(kv.isa, rule)),
            **inputs,
        )
        return out

    def store_hidden(self, x: Tensor, hidden_cache: HiddenStateCache) -> None:
        self._use_hidden_cache("store_hidden", hidden_cache, hidden_cache.width, x=self.computed(x))

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> Rows:
        out = Rows.new("load_hidden", self._batch.rows, hidden_cache.width)
        self._use_hidden_cache("load_hidden", hidden_cache, hidden_cache.width, back=back, out=out)
        return out

    def _merge(
        self,
        softmaxes: Rows,
        heads: int,
        head_size: int,
        splits: int,
        horizon_word: int,
        sinks: FloatArray | None,
    ) -> Rows:
        out = Rows.new("merge_splits", self._batch.rows, heads * head_size)
        self._tape.record(
            "merge_splits",
            Work(self._batch.rows.count, heads, _MERGE_GRAIN),
            softmaxes=softmaxes,
            softmax_floats=softmaxes.width // (heads * splits),
            row_table=self._batch.row_table,
            horizon_word=horizon_word,
            heads=heads,
            head_size=head_size,
            splits=splits,
            sinks=sinks,
            out=out,
        )
        return out

    def _use_hidden_cache(
        self, kernel: str, state: State, size: int, **arguments: Argument | Rows
    ) -> None:
        self._tape.record(
            f"{kernel}_{self._memory.format.name}",
            Work(self._batch.rows.count, grain=_ROW_GRAIN),
            width=round_up(size, BLOCK),
            table_word=_table_word(state),
            **self._paging(state) | arguments,
        )

    def _paging(self, state: State) -> dict[str, Argument]:
        self._batch.use(state)
        return {
            "row_table": self._batch.row_table,
            "page_tables": self._batch.page_tables,
            "pool": self._memory.pages_of(state),
        }

    def _heads(self, layer: AttentionSpec, rope: Rope) -> dict[str, Argument]:
        cos_sin = self._batch.rope_table(rope)
        return self._paging(layer) | {
            "table_word": _table_word(layer),
            "rope_table": cos_sin,
            "rotary_size": cos_sin.shape[1],
            "head_bytes": self._memory.format.head_bytes(layer.head_size),
            "head_size": layer.head_size,
        }


def _table_word(state: State) -> int:
    return PAGE_TABLE if window_reach(state) is None else WINDOW_TABLE
