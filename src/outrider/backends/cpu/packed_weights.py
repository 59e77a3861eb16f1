"""A model's weights, as kernels read them."""

from dataclasses import dataclass

import numpy as np

from outrider.backends.cpu.weight_plan import CpuWeightPlan, Packed
from outrider.models.inventory import Group
from outrider.models.ops import Matrix, Vector
from outrider.system.arrays import ByteArray, FloatArray, round_up
from outrider.weights.blocks import BLOCK


@dataclass(frozen=True)
class PackedWeights:
    """Matrices that are not in the `plan` are the `kv_source`'s."""

    plan: CpuWeightPlan
    data: ByteArray
    digest: str = ""
    kv_source: "PackedWeights | None" = None

    def parts(self, group: Group) -> list[tuple[Packed, ByteArray]]:
        if self.kv_source and group not in self.plan.groups:
            return self.kv_source.parts(group)
        parts = self.plan.groups[group]
        return [(part, self.data[part.offset : part.offset + part.size]) for part in parts]

    def vector(self, vector: Vector | None, size: int) -> FloatArray:
        """Filled up with zeros, to `size` and on to a whole block."""
        padded = np.zeros(round_up(size, BLOCK), np.float32)
        if vector:
            padded[: vector.size] = self.plan.tensors[vector.name].floats()
        return padded

    def biases(self, matrices: Group) -> FloatArray:
        """Side by side, as their results lie. If experts have any, there is a row for each."""
        rows = max((matrix.experts or 1) if matrix.bias else 1 for matrix in matrices)
        return np.hstack([self._bias(matrix, rows) for matrix in matrices])

    def _bias(self, matrix: Matrix, rows: int) -> FloatArray:
        padded = np.zeros((rows, round_up(matrix.outputs, BLOCK)), np.float32)
        if matrix.bias:
            floats = self.plan.tensors[matrix.bias.name].floats()
            padded[:, : matrix.outputs] = floats.reshape(rows, matrix.outputs)
        return padded
