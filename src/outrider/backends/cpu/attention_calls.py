"""Records the calls of attention layers, and of the hidden-state caches in the same pages."""

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.kernels.attention import SOFTMAX_HEADER, scratch_floats
from outrider.backends.cpu.kernels.kv_cache import (
    BEFORE_ANCHOR,
    PAGE_TABLE,
    POSITION,
    SEGMENT_FIRST,
    SEGMENT_LAST,
    WINDOW_TABLE,
)
from outrider.backends.cpu.rope_table import CpuRopeTable
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.cpu.tape import Rows, Tape
from outrider.backends.model_runner import Capacity
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.models.ops import (
    Attention,
    HiddenStateCache,
    Rope,
    SharedKvAttention,
    State,
    reach_of,
)
from outrider.system.arrays import FloatArray, ceil_div, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_HEAD_GRAIN = _ROW_GRAIN = 16
_MERGE_GRAIN = 128
# With few KV heads the context is split, to give threads more to share. The number of splits
# decides the order of sums, so it may depend on the model and never on the machine.
_ATTENTION_ITEMS, _MAX_SPLITS = 32, 4


class AttentionCalls:
    def __init__(
        self, tape: Tape, batch: CpuBatchTables, memory: StateMemory, capacity: Capacity
    ) -> None:
        self._tape = tape
        self._batch = batch
        self._memory = memory
        self._capacity, self._positions = capacity, capacity.positions
        self._rope_tables: dict[Rope, CpuRopeTable] = {}

    def cover(self, rows: int) -> None:
        """Fill the first `rows` of every RoPE table, for a batch that reads them."""
        for table in self._rope_tables.values():
            table.cover(rows)

    def store(self, keys: Rows, values: Rows, layer: Attention) -> None:
        batch, kv = self._batch, self._memory.format
        self._tape.record(
            f"store_kv_{kv.name}",
            Work(batch.rows.count, layer.kv_heads, _HEAD_GRAIN),
            keys=keys,
            values=values,
            rows=batch.rows.count,
            **self._heads(layer, layer.rotation),
        )

    def attend(
        self, queries: Rows, how: SharedKvAttention, sinks: FloatArray | None = None
    ) -> Rows:
        """Attend over stored keys and values. A layer's own queries are a case of shared KV."""
        batch, kv, layer = self._batch, self._memory.format, how.kv_source
        horizon_word = POSITION if layer.causal else SEGMENT_LAST
        edge_word = SEGMENT_FIRST if layer.anchored else SEGMENT_LAST
        if how.anchored:
            batch.needs.anchor = True
            horizon_word = edge_word = BEFORE_ANCHOR
        splits = min(ceil_div(_ATTENTION_ITEMS, layer.kv_heads), _MAX_SPLITS)
        softmax_floats = SOFTMAX_HEADER + round_up(layer.head_size, BLOCK)
        softmaxes = Rows.new("attend", batch.rows, how.heads * splits * softmax_floats)
        group = how.heads // layer.kv_heads
        self._tape.record(
            f"attend_{kv.name}",
            Work(batch.spans, layer.kv_heads * splits),
            queries=queries,
            scale=how.scale,
            window=min(layer.window or self._positions, self._positions),
            edge_word=edge_word,
            first_seen=layer.first,
            horizon_word=horizon_word,
            anchored=how.anchored,
            span_table=batch.span_table,
            kv_heads=layer.kv_heads,
            group=group,
            splits=splits,
            out=softmaxes,
            softmax_floats=softmax_floats,
            scratch=self._tape.scratch(scratch_floats(kv.isa, group, softmax_floats)),
            **self._heads(layer, how.rotation),
        )
        out = Rows.new("merge_splits", batch.rows, queries.width)
        self._tape.record(
            "merge_splits",
            Work(batch.rows.count, how.heads, _MERGE_GRAIN),
            softmaxes=softmaxes,
            softmax_floats=softmax_floats,
            row_table=batch.row_table,
            horizon_word=horizon_word,
            heads=how.heads,
            head_size=layer.head_size,
            splits=splits,
            sinks=sinks,
            out=out,
        )
        return out

    def store_hidden(self, x: Rows, hidden_cache: HiddenStateCache) -> None:
        self._use_hidden_cache("store_hidden", hidden_cache, x=x)

    def load_hidden(self, hidden_cache: HiddenStateCache) -> Rows:
        out = Rows.new("load_hidden", self._batch.rows, hidden_cache.width)
        self._use_hidden_cache("load_hidden", hidden_cache, out=out)
        return out

    def _use_hidden_cache(
        self, kernel: str, hidden_cache: HiddenStateCache, **arguments: Argument | Rows
    ) -> None:
        self._tape.record(
            f"{kernel}_{self._memory.format.name}",
            Work(self._batch.rows.count, grain=_ROW_GRAIN),
            width=round_up(hidden_cache.width, BLOCK),
            **self._paging(hidden_cache),
            **arguments,
        )

    def _paging(self, state: State) -> dict[str, Argument]:
        self._batch.needs.add(state)
        return {
            "row_table": self._batch.row_table,
            "page_tables": self._batch.page_tables,
            "pool": self._memory.pages_of(state),
        }

    def _heads(self, layer: Attention, rope: Rope) -> dict[str, Argument]:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = CpuRopeTable(rope, self._capacity)
        cos_sin = self._rope_tables[rope].cos_sin
        return self._paging(layer) | {
            "table_word": PAGE_TABLE if reach_of(layer) is None else WINDOW_TABLE,
            "rope_table": cos_sin,
            "rotary_size": cos_sin.shape[1],
            "head_bytes": self._memory.format.head_bytes(layer.head_size),
            "head_size": layer.head_size,
        }
