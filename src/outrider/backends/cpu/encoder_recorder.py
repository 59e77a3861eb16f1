"""Records an encoder's matmuls, which may be in 16-bit integers."""

from dataclasses import replace

import numpy as np

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.formats import Int16Format
from outrider.backends.cpu.kernels.int16_matmul import BLOCK_ROWS, row_floats
from outrider.backends.cpu.kernels.small_ops import FUNCTIONS
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.recorder import Pending, Recorder, Tensor
from outrider.backends.cpu.tape import Rows, Tape
from outrider.jit.thread_pool import Work
from outrider.models.inventory import Group
from outrider.system.arrays import ceil_div, round_up
from outrider.weights.blocks import BLOCK

_ROW_GRAIN = 8
_GELU = list(FUNCTIONS).index("gelu_erf")


class EncoderRecorder(Recorder):
    def __init__(self, tape: Tape, weights: PackedWeights, batch: CpuBatchTables) -> None:
        super().__init__(tape, weights, batch)
        self._row_blocks = np.zeros(1, np.int64)

    def set_rows(self, count: int) -> None:
        """Set the number of rows of the next replay."""
        self._batch.rows.make_one_run(count)
        self._row_blocks[0] = ceil_div(count, BLOCK_ROWS)

    def _matmul(self, x: Tensor, group: Group, residual: Rows | None) -> list[Rows]:
        (part, weights), *_ = self.weights.parts(group)
        if not isinstance(part.format, Int16Format):
            return super()._matmul(x, group, residual)
        out, results = Rows.new("linear", x.row_set, part.outputs), []
        self._tape.record(
            "matmul_int16",
            Work(self._row_blocks, part.panels // 2),
            weights=weights,
            panel_pairs=part.panels // 2,
            bias=self.weights.biases(group),
            activations=self._rounded(x, part.inputs),
            rows=x.row_set.count,
            width=part.inputs,
            residual=residual,
            out=out,
        )
        for matrix in group:
            results.append(replace(out, width=matrix.outputs))
            out = replace(out, offset=out.offset + round_up(matrix.outputs, BLOCK))
        return results

    def _rounded(self, x: Tensor, width: int) -> Rows:
        """Round a matmul's input. A GELU before it is computed in the same kernel."""
        out = Rows.new("round_rows", x.row_set, row_floats(width))
        if isinstance(x, Pending) and x.arguments.get("function") == _GELU:
            kernel, source = "round_gelu_rows", x.arguments["x"]
        else:
            kernel, source = "round_rows", self.computed(x)
        work, scratch = Work(x.row_set.count, grain=_ROW_GRAIN), self._tape.scratch(width)
        self._tape.record(kernel, work, x=source, width=width, scratch=scratch, out=out)
        return out
