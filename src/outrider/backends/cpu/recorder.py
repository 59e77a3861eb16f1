"""The CPU's `Ops`: writes down kernel calls, which the thread pool replays for every batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outrider.backends.cpu.batch_tables import BatchTables
from outrider.backends.cpu.buffers import Buffer, assign_memory
from outrider.backends.cpu.formats import PanelFormat
from outrider.backends.cpu.kernels.activations import Activations
from outrider.backends.cpu.kernels.attention import CHUNK, SOFTMAX_HEADER, SPAN_ROWS
from outrider.backends.cpu.kernels.catalogue import activation_layout
from outrider.backends.cpu.kv_pool import KvPool, Rotations
from outrider.backends.cpu.packing import WeightPlan
from outrider.core.arrays import ByteArray, FloatArray, ceil_div, lazy_floats, round_up
from outrider.core.backend import Capacity
from outrider.core.ops import Attention, Matrix, Vector
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import ONCE, Counter, KernelCall, Work
from outrider.weights.quantization import BLOCK

# The least work that is worth handing to another core.
_MATMUL_GRAIN_BYTES = 16384
_BLOCK_GRAIN = 128
_ROW_GRAIN = 16
_HEAD_GRAIN = 16
_MERGE_GRAIN = 128
# With few KV heads the context is split, to give threads more to share. The split decides the order
# of sums, so it may depend on the model and never on the machine.
_ATTENTION_ITEMS, _MOST_PARTS = 32, 4
# Keeps rows out of each other's cache sets, and lets a kernel load a vector at a row's very end.
_ROW_PADDING = 16


@dataclass(frozen=True)
class Rows:
    """`width` features from column `offset` of a buffer, then zeros up to a whole block."""

    buffer: Buffer
    count: Counter
    width: int
    offset: int = 0

    @property
    def stride(self) -> int:
        return self.buffer.stride


@dataclass(frozen=True)
class Pending:
    """A small op, put off so that it can write straight into the next product's input."""

    kernel: str
    count: Counter
    work: Work
    arguments: Mapping[str, Argument | Rows]


Tensor = Rows | Pending


class Recorder:
    def __init__(
        self,
        plan: WeightPlan,
        weights: ByteArray,
        kv_pool: KvPool,
        batch: BatchTables,
        capacity: Capacity,
        threads: int,
    ) -> None:
        self.rotations: dict[tuple[float, ...], Rotations] = {}
        self._isa = plan.isa
        self._plan = plan
        self._weights = weights
        self._kv_pool = kv_pool
        self._batch = batch
        self._capacity = capacity
        self._threads = threads
        self._scratches: dict[int, FloatArray] = {}
        self._calls: list[tuple[str, Work, Mapping[str, Argument | Rows]]] = []

    def finish(self, result: Tensor) -> tuple[list[KernelCall], FloatArray]:
        """The calls with their memory, and the array in which a replay leaves the result."""
        result = _computed(result)
        uses = [
            [value.buffer for value in arguments.values() if isinstance(value, Rows)]
            for _, _, arguments in self._calls
        ]
        memory = assign_memory([*uses, [result.buffer]], self._capacity.rows)

        def bound(value: Argument | Rows) -> Argument:
            return memory[value.buffer][:, value.offset :] if isinstance(value, Rows) else value

        calls = [
            KernelCall(kernel, work, {name: bound(value) for name, value in arguments.items()})
            for kernel, work, arguments in self._calls
        ]
        return calls, memory[result.buffer][:, result.offset : result.offset + result.width]

    def embed(self, table: Matrix) -> Tensor:
        packed = self._plan.groups[table,]
        out = _new_rows("embed", self._batch.rows, table.inputs)
        self._record(
            f"embed_{packed.format.name}",
            Work(out.count),
            weights=self._weights[packed.offset :],
            tokens=self._batch.tokens,
            blocks=packed.blocks,
            out=out,
            stride=out.stride,
        )
        return out

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        x = _computed(x)
        arguments: dict[str, Argument | Rows] = {"x": x, "stride": x.stride, "width": x.width}
        arguments |= {"weight": self._vector(weight, weight.size), "epsilon": epsilon}
        return Pending("rms_norm", x.count, Work(x.count, grain=_ROW_GRAIN), arguments)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = _computed(gate), _computed(up)
        return _by_block(
            "swiglu", up, gate=gate, gate_stride=gate.stride, up=up, up_stride=up.stride
        )

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self._multiply(x, (matrix,), _computed(residual) if residual else None)[0]

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        return self._multiply(x, matrices, None)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
        queries, keys, values = _computed(queries), _computed(keys), _computed(values)
        batch, kv = self._batch, self._kv_pool.format
        paging: dict[str, Argument] = {
            "rotations": self._rotations(layer),
            "row_table": batch.row_table,
            "page_tables": batch.page_tables,
            "pool": self._kv_pool.start_of(layer),
            "page_bytes": self._kv_pool.page_bytes,
            "head_bytes": kv.head_bytes(layer.head_size),
            "head_size": layer.head_size,
        }
        self._record(
            f"store_kv_{kv.name}",
            Work(batch.rows, layer.kv_heads, _HEAD_GRAIN),
            keys=keys,
            key_stride=keys.stride,
            values=values,
            value_stride=values.stride,
            rows=batch.rows,
            **paging,
        )
        parts = min(ceil_div(_ATTENTION_ITEMS, layer.kv_heads), _MOST_PARTS)
        softmax_floats = SOFTMAX_HEADER + round_up(layer.head_size, BLOCK)
        softmaxes = _new_rows("attend", batch.rows, layer.heads * parts * softmax_floats)
        group = layer.heads // layer.kv_heads
        scratch = self._scratch(
            self._isa.sweep.queries * CHUNK + SPAN_ROWS * group * 2 * softmax_floats
        )
        self._record(
            f"attend_{kv.name}",
            Work(batch.spans, layer.kv_heads * parts),
            queries=queries,
            query_stride=queries.stride,
            span_table=batch.span_table,
            kv_heads=layer.kv_heads,
            group=group,
            parts=parts,
            scratch=scratch,
            scratch_stride=scratch.shape[1],
            out=softmaxes,
            out_stride=softmaxes.stride,
            softmax_floats=softmax_floats,
            **paging,
        )
        out = _new_rows("merge_parts", batch.rows, queries.width)
        self._record(
            "merge_parts",
            Work(batch.rows, layer.heads, _MERGE_GRAIN),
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

    def output_rows(self, x: Tensor) -> Tensor:
        x = _computed(x)
        out = _new_rows("output_rows", self._batch.outputs, x.width)
        self._record(
            "gather_rows",
            Work(out.count, grain=_ROW_GRAIN),
            x=x,
            stride=x.stride,
            indices=self._batch.output_rows,
            blocks=ceil_div(x.width, BLOCK),
            out=out,
            out_stride=out.stride,
        )
        return out

    def _multiply(self, x: Tensor, group: tuple[Matrix, ...], residual: Rows | None) -> list[Rows]:
        packed = self._plan.groups[group]
        layout, activations = self._lay_out(x, packed.format, packed.blocks)
        out = _new_rows("linear", x.count, packed.outputs)
        weights = self._weights[packed.offset : packed.offset + packed.size]
        self._record(
            f"matmul_{packed.format.name}_{layout.name}",
            Work(ONCE, packed.panels, _MATMUL_GRAIN_BYTES // packed.panel_bytes, weights),
            weights=weights,
            bias=np.concatenate([self._vector(matrix.bias, matrix.outputs) for matrix in group]),
            activations=activations,
            rows=x.count,
            blocks=packed.blocks,
            residual=residual or 0,
            residual_stride=residual.stride if residual else 0,
            out=out,
            stride=out.stride,
        )
        parts, offset = [], 0
        for matrix in group:
            parts.append(replace(out, width=matrix.outputs, offset=offset))
            offset += round_up(matrix.outputs, BLOCK)
        return parts

    def _lay_out(self, x: Tensor, panels: PanelFormat, blocks: int) -> tuple[Activations, Rows]:
        layout = activation_layout(panels, self._plan.full_precision)
        if isinstance(x, Rows):
            x = _by_block("copy", x, x=x, stride=x.stride)
        records = _new_rows("activations", x.count, blocks * layout.record_bytes // 4)
        self._record(
            f"{x.kernel}_{layout.name}",
            x.work,
            rows=x.count,
            blocks=blocks,
            out=records,
            **x.arguments,
        )
        return layout, records

    def _vector(self, vector: Vector | None, size: int) -> FloatArray:
        padded = np.zeros(round_up(size, BLOCK), np.float32)
        if vector:
            padded[:size] = self._plan.tensors[vector.name].floats()
        return padded

    def _rotations(self, layer: Attention) -> FloatArray:
        frequencies = layer.rope_frequencies
        if frequencies not in self.rotations:
            self.rotations[frequencies] = Rotations(frequencies, self._capacity.positions)
        return self.rotations[frequencies].table

    def _scratch(self, floats: int) -> FloatArray:
        """A row for each thread."""
        if floats not in self._scratches:
            self._scratches[floats] = lazy_floats(self._threads, floats)
        return self._scratches[floats]

    def _record(self, kernel: str, work: Work, /, **arguments: Argument | Rows) -> None:
        self._calls.append((kernel, work, arguments))


def _new_rows(op: str, count: Counter, width: int) -> Rows:
    return Rows(Buffer(f"{op} {width}", round_up(width, BLOCK) + _ROW_PADDING), count, width)


def _by_block(kernel: str, shape: Rows, /, **arguments: Argument | Rows) -> Pending:
    work = Work(shape.count, ceil_div(shape.width, BLOCK), _BLOCK_GRAIN)
    return Pending(kernel, shape.count, work, arguments)


def _computed(x: Tensor) -> Rows:
    if isinstance(x, Pending):
        raise NotImplementedError(f"on the CPU, only a matrix product can follow {x.kernel}")
    return x
