"""The CPU back end's stateless `Ops`. They record kernel calls, to replay for every batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.adapters import CpuAdapters
from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.kernels.activations import Layout
from outrider.backends.cpu.kernels.catalogue import activation_layout
from outrider.backends.cpu.kernels.experts import SCRATCH_FLOATS
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.backends.cpu.kernels.small_ops import FUNCTIONS, STRIP
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.tape import PLAIN, Arguments, Rows, Tape
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import ONCE, Work
from outrider.models.inventory import Group
from outrider.models.specs import (
    Activation,
    Convolution,
    Experts,
    HyperConnection,
    Matrix,
    Norm,
    Routing,
    Vector,
)
from outrider.system.arrays import FloatArray, ceil_div, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_MATMUL_GRAIN_BYTES = 8192
_BLOCK_GRAIN = 128
_ROW_GRAIN = 16
_HEAD_GRAIN = 128
_CONVOLUTION_GRAIN = _ROUTING_GRAIN = 4


@dataclass(frozen=True)
class Pending:
    """A small op that is recorded only once it is known which layouts its readers need."""

    kernel: str
    row_set: RowSet
    width: int
    work: Work
    arguments: Arguments
    results: dict[str, Rows] = field(default_factory=dict)


Tensor = Rows | Pending


class _Slots:
    """The rows that the experts see, one for each choice of each row. Layers use them in turn."""

    def __init__(self, routing: Routing, rows: int) -> None:
        self.row_set = RowSet(count := rows * routing.chosen)
        self.choices, self.slot_of_choice, self.row_of_slot = np.zeros((3, count), np.int64)
        self.weights = np.zeros(count, np.float32)


class Recorder:
    """`touched` counts the experts that all `moe_layers` have run since it was last reset."""

    def __init__(self, tape: Tape, weights: PackedWeights, batch: CpuBatchTables) -> None:
        self.weights = weights
        self.adapters: CpuAdapters | None = None
        self.moe_layers, self.touched = 0, np.zeros(1, np.int64)
        self._tape, self._batch = tape, batch
        self._slots: dict[Routing, _Slots] = {}
        self._head_slots: dict[int, tuple[RowSet, NDArray[np.int64]]] = {}
        self._each_row = np.arange(batch.rows.capacity, dtype=np.int64)

    def computed(self, x: Tensor) -> Rows:
        return x if isinstance(x, Rows) else self._lay_out(x, PLAIN)

    def embed(self, table: Matrix) -> Tensor:
        return self._embed(table, self._batch.tokens, 0)

    def embed_positions(self, table: Matrix, first: int) -> Tensor:
        return self._embed(table, self._batch.positions, first)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = self.computed(x), self.computed(y)
        return _by_block("add", x.row_set, x.width, x=x, y=y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._gather(x, x.row_set, self._each_row, factor)

    def multiply(self, x: Tensor, weight: Vector) -> Tensor:
        return self._gather(x, x.row_set, self._each_row, weight=weight)

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        x, width = self.computed(x), x.width // count
        parts = [replace(x, width=width, offset=x.offset + part * width) for part in range(count)]
        # One that ends inside a block needs zeros after it, and so a copy.
        return [self.concat(part) for part in parts] if width % BLOCK else parts

    def concat(self, *parts: Tensor) -> Tensor:
        whole = out = Rows.new("concat", parts[0].row_set, sum(part.width for part in parts))
        for x in map(self.computed, parts):
            work = Work(x.row_set.count, grain=max(_BLOCK_GRAIN * BLOCK // x.width, 1))
            self._tape.record("copy", work, x=x, size=x.width, out=out)
            out = replace(out, offset=out.offset + x.width)
        return whole

    def convolve(self, x: Tensor, deltas: Tensor, convolution: Convolution) -> Tensor:
        x, deltas = self.computed(x), self.computed(deltas)
        out = Rows.new("convolve", x.row_set, x.width)
        self._tape.record(
            "convolve",
            Work(x.row_set.count, grain=_CONVOLUTION_GRAIN),
            x=x,
            size=x.width,
            base=self.weights.vector(convolution.base, convolution.base.size + BLOCK),
            deltas=deltas,
            length=convolution.length,
            group_size=convolution.group_size,
            row_table=self._batch.row_table,
            out=out,
        )
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = self.computed(x)
        arguments: Arguments = {
            "x": x,
            "size": x.width,
            "weight": self.weights.vector(norm.weight, x.width),
            "bias": self.weights.vector(norm.bias, x.width),
            "epsilon": norm.epsilon,
            "centered": norm.centered,
        }
        work = Work(x.row_set.count, grain=_ROW_GRAIN)
        return Pending("norm", x.row_set, x.width, work, arguments)

    def norm_heads(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        x = self.computed(x)
        out, heads = Rows.new("norm_heads", x.row_set, x.width), x.width // weight.size
        self._tape.record(
            "norm_heads",
            Work(x.row_set.count, heads, _HEAD_GRAIN),
            x=x,
            heads=heads,
            size=weight.size,
            weight=self.weights.vector(weight, weight.size),
            epsilon=epsilon,
            out=out,
        )
        return out

    def activate(
        self,
        x: Tensor,
        function: Activation,
        times: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        x, factors = self.computed(x), self.computed(times) if times else None
        width = (factors or x).width
        return _by_block(
            "activate",
            x.row_set,
            width,
            x=x,
            single=x.width == 1,
            size=width,
            function=list(FUNCTIONS).index(function),
            times=factors,
            limit=math.inf if limit is None else limit,
        )

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self._matmul(x, (matrix,), self.computed(residual) if residual else None)[0]

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        return self._matmul(x, matrices, None)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        x, heads = self.computed(x), matrix.experts
        count = heads * x.row_set.capacity
        slots, each_slot = self._head_slots.setdefault(
            count, (RowSet(count), np.arange(count, dtype=np.int64))
        )
        inputs = Rows.new("split_heads", slots, matrix.inputs)
        shape: Arguments = {"rows": x.row_set.count, "heads": heads}
        work = Work(ONCE, heads, _BLOCK_GRAIN * BLOCK // matrix.inputs)
        self._tape.record(
            "split_heads", work, x=x, size=matrix.inputs, slots=slots.table, out=inputs, **shape
        )
        [results] = self._matmul(self._gather(inputs, slots, each_slot), (matrix,), None)
        out = Rows.new("join_heads", x.row_set, heads * matrix.outputs)
        work = Work(x.row_set.count, heads, _HEAD_GRAIN)
        self._tape.record("join_heads", work, x=results, size=matrix.outputs, out=out, **shape)
        return out

    def stream_coefficients(self, logits: Tensor, connection: HyperConnection) -> Tensor:
        out = Rows.new("stream_coefficients", logits.row_set, logits.width)
        self._tape.record(
            "stream_coefficients",
            Work(logits.row_set.count, grain=_ROUTING_GRAIN),
            logits=self.computed(logits),
            base=self._optional(connection.base),
            scales=self._optional(connection.scales),
            count=connection.streams,
            iterations=connection.iterations,
            epsilon=connection.epsilon,
            out=out,
        )
        return out

    def read_streams(self, streams: Tensor, coefficients: Tensor, count: int) -> Tensor:
        pre = self.computed(coefficients)
        return self._mix_streams(streams, count, 1, mix=pre, x=None, post=None)

    def write_streams(self, streams: Tensor, x: Tensor, coefficients: Tensor, count: int) -> Tensor:
        pre = self.computed(coefficients)
        post, mix = (replace(pre, offset=pre.offset + part * count) for part in (1, 2))
        return self._mix_streams(streams, count, count, mix=mix, x=self.computed(x), post=post)

    def moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        slots = self._route(self.computed(router_logits), experts)
        inputs = self._gather(x, slots.row_set, slots.row_of_slot)
        gate, up = self.linears(inputs, experts.gate, experts.up)
        inner = self.activate(gate, experts.activation, up, experts.limit)
        results = self.computed(self.linear(inner, experts.down))
        out = Rows.new("sum_choices", x.row_set, results.width)
        self._tape.record(
            "sum_choices",
            Work(x.row_set.count, grain=_ROUTING_GRAIN),
            results=results,
            chosen=experts.routing.chosen,
            slot_of_choice=slots.slot_of_choice,
            weights=slots.weights,
            width=round_up(results.width, BLOCK),
            out=out,
        )
        return out

    def output_rows(self, x: Tensor) -> Tensor:
        return self._gather(x, self._batch.outputs, self._batch.output_rows)

    def _optional(self, vector: Vector | None) -> FloatArray | None:
        return self.weights.vector(vector, vector.size) if vector else None

    def _mix_streams(
        self, streams: Tensor, count: int, results: int, **operands: Rows | None
    ) -> Rows:
        size = streams.width // count
        out = Rows.new("mix_streams", streams.row_set, results * size)
        self._tape.record(
            "mix_streams",
            Work(streams.row_set.count, results, _BLOCK_GRAIN * BLOCK // size),
            streams=self.computed(streams),
            count=count,
            size=size,
            results=results,
            out=out,
            **operands,
        )
        return out

    def _route(self, logits: Rows, experts: Experts) -> _Slots:
        routing = experts.routing
        slots = self._slots.setdefault(routing, _Slots(routing, logits.row_set.capacity))
        self.moe_layers += 1
        self._tape.record(
            "route",
            Work(logits.row_set.count, grain=_ROUTING_GRAIN),
            logits=logits,
            bias=self.weights.vector(experts.bias, routing.experts),
            experts=routing.experts,
            chosen=routing.chosen,
            softmax=routing.scoring == "softmax",
            normalized=routing.normalized,
            scale=routing.scale,
            groups=routing.groups,
            chosen_groups=routing.chosen_groups,
            group_ranks=routing.group_ranks,
            scales=self._optional(experts.scales),
            choices=slots.choices,
            weights=slots.weights,
            scratch=self._tape.scratch(SCRATCH_FLOATS * routing.experts),
        )
        self._tape.record(
            "sort_by_expert",
            Work(ONCE),
            rows=logits.row_set.table,
            experts=routing.experts,
            chosen=routing.chosen,
            choices=slots.choices,
            cursors=np.zeros(routing.experts, np.int64),
            slots=slots.row_set.table,
            slot_of_choice=slots.slot_of_choice,
            row_of_slot=slots.row_of_slot,
            touched=self.touched,
        )
        return slots

    def _embed(self, table: Matrix, indices: NDArray[np.int64], first: int) -> Rows:
        [(packed, weights)] = self.weights.parts((table,))
        out = Rows.new("embed", self._batch.rows, table.inputs)
        self._tape.record(
            f"embed_{packed.format.name}",
            Work(out.row_set.count),
            weights=weights,
            indices=indices,
            first=first,
            width=packed.inputs,
            out=out,
        )
        return out

    def _gather(
        self,
        x: Tensor,
        row_set: RowSet,
        sources: NDArray[np.int64],
        factor: float = 1.0,
        weight: Vector | None = None,
    ) -> Pending:
        x = self.computed(x)
        return _by_block(
            "gather",
            row_set,
            x.width,
            x=x,
            sources=sources,
            factor=factor,
            weight=self.weights.vector(weight, x.width) if weight else None,
        )

    def _matmul(self, x: Tensor, group: Group, residual: Rows | None) -> list[Rows]:
        parts, given = self.weights.parts(group), x
        x = self._gather(x, x.row_set, self._each_row) if isinstance(x, Rows) else x
        out, results = Rows.new("linear", x.row_set, sum(part.outputs for part, _ in parts)), []
        for part, weights in parts:
            layout = activation_layout(part.format, self.weights.plan.full_precision)
            stream = None if part.experts else weights  # the experts are not known in advance
            self._tape.record(
                f"matmul_{part.format.name}_{layout.name}",
                Work(
                    x.row_set.row_groups,
                    part.panels,
                    _MATMUL_GRAIN_BYTES // part.panel_bytes,
                    stream,
                ),
                weights=weights,
                panel_count=part.panels,
                bias=self.weights.biases(part.matrices),
                activations=self._lay_out(x, layout),
                rows=x.row_set.table,
                width=part.inputs,
                residual=residual,
                out=out,
            )
            for matrix in part.matrices:
                results.append(replace(out, width=matrix.outputs))
                out = replace(out, offset=out.offset + round_up(matrix.outputs, BLOCK))
        if self.adapters and not group[0].experts:
            self.adapters.record(self._tape, self._for_adapters(given), group, results)
        return results

    def _for_adapters(self, x: Tensor) -> Rows:
        """Return `x` in floats. Unless another op needs them, a plain batch skips this."""
        assert self.adapters
        if isinstance(x, Rows) or PLAIN.name in x.results:
            return self.computed(x)
        work = replace(x.work, counter=self.adapters.rows_if_adapted(x.row_set))
        return self.computed(replace(x, work=work, results={}))

    def _lay_out(self, x: Pending, layout: Layout) -> Rows:
        if layout.name not in x.results:
            x.results[layout.name] = out = Rows.new("small op", x.row_set, x.width, layout)
            self._tape.record(
                f"{x.kernel}_{layout.name}",
                x.work,
                rows=x.row_set.table,
                width=round_up(x.width, BLOCK),
                out=out,
                **x.arguments,
            )
        return x.results[layout.name]


def _by_block(kernel: str, row_set: RowSet, width: int, /, **arguments: Argument | Rows) -> Pending:
    work = Work(row_set.count, ceil_div(width, STRIP), _BLOCK_GRAIN * BLOCK // STRIP)
    return Pending(kernel, row_set, width, work, arguments)
