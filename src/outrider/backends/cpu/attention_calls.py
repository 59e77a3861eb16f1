"""The calls that make a layer of attention."""

from outrider.backends.cpu.batch_tables import BatchTables
from outrider.backends.cpu.kernels.attention import SOFTMAX_HEADER, scratch_floats
from outrider.backends.cpu.kv_pool import KvPool, Rotations
from outrider.backends.cpu.tape import Rows, Tape
from outrider.core.arrays import ceil_div, round_up
from outrider.core.ops import Attention, Rotation
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_HEAD_GRAIN = 16
_MERGE_GRAIN = 128
# With few KV heads the context is split, to give threads more to share. The split decides the order
# of sums, so it may depend on the model and never on the machine.
_ATTENTION_ITEMS, _MOST_PARTS = 32, 4


class AttentionCalls:
    def __init__(self, tape: Tape, batch: BatchTables, kv_pool: KvPool, positions: int) -> None:
        self._tape = tape
        self._batch = batch
        self._kv_pool = kv_pool
        self._positions = positions
        self._rotations: dict[Rotation, Rotations] = {}

    def cover(self, positions: int) -> None:
        """Get ready for a batch that reaches this far."""
        for rotations in self._rotations.values():
            rotations.cover(positions)

    def record(self, queries: Rows, keys: Rows, values: Rows, layer: Attention) -> Rows:
        batch, kv, paging = self._batch, self._kv_pool.format, self._paging(layer)
        self._tape.record(
            f"store_kv_{kv.name}",
            Work(batch.rows.count, layer.kv_heads, _HEAD_GRAIN),
            keys=keys,
            key_stride=keys.stride,
            values=values,
            value_stride=values.stride,
            rows=batch.rows.count,
            **paging,
        )
        parts = min(ceil_div(_ATTENTION_ITEMS, layer.kv_heads), _MOST_PARTS)
        softmax_floats = SOFTMAX_HEADER + round_up(layer.head_size, BLOCK)
        softmaxes = Rows.new("attend", batch.rows, layer.heads * parts * softmax_floats)
        group = layer.heads // layer.kv_heads
        self._tape.record(
            f"attend_{kv.name}",
            Work(batch.spans, layer.kv_heads * parts),
            queries=queries,
            query_stride=queries.stride,
            scale=layer.scale,
            window=min(layer.window or self._positions, self._positions),
            span_table=batch.span_table,
            kv_heads=layer.kv_heads,
            group=group,
            parts=parts,
            out=softmaxes,
            out_stride=softmaxes.stride,
            softmax_floats=softmax_floats,
            **self._tape.scratch(scratch_floats(kv.isa, group, softmax_floats)),
            **paging,
        )
        out = Rows.new("merge_parts", batch.rows, queries.width)
        self._tape.record(
            "merge_parts",
            Work(batch.rows.count, layer.heads, _MERGE_GRAIN),
            softmaxes=softmaxes,
            stride=softmaxes.stride,
            softmax_floats=softmax_floats,
            row_table=batch.row_table,
            heads=layer.heads,
            head_size=layer.head_size,
            parts=parts,
            out=out,
            out_stride=out.stride,
        )
        return out

    def _paging(self, layer: Attention) -> dict[str, Argument]:
        if layer.rotation not in self._rotations:
            self._rotations[layer.rotation] = Rotations(layer.rotation, self._positions)
        rotations = self._rotations[layer.rotation].table
        return {
            "rotations": rotations,
            "rotary_size": rotations.shape[1],
            "row_table": self._batch.row_table,
            "page_tables": self._batch.page_tables,
            "pool": self._kv_pool.start_of(layer),
            "page_bytes": self._kv_pool.page_bytes,
            "head_bytes": self._kv_pool.format.head_bytes(layer.head_size),
            "head_size": layer.head_size,
        }
