"""A model's weights, as kernels read them."""

from dataclasses import dataclass

import numpy as np

from outrider.backends.cpu.weight_plan import CpuWeightPlan, PackedMatrix
from outrider.models.inventory import Group
from outrider.models.ops import Matrix, Vector
from outrider.system.arrays import ByteArray, FloatArray, round_up
from outrider.weights.blocks import BLOCK


@dataclass(frozen=True)
class PackedWeights:
    """Packed matrices. A draft head takes those that are not in its `plan` from its target's."""

    plan: CpuWeightPlan
    data: ByteArray
    digest: str = ""
    kv_source: "PackedWeights | None" = None

    def parts(self, group: Group) -> list[tuple[PackedMatrix, ByteArray]]:
        if self.kv_source and group not in self.plan.groups:
            return self.kv_source.parts(group)
        parts = self.plan.groups[group]
        return [(part, self.data[part.offset : part.offset + part.size]) for part in parts]

    def vector(self, vector: Vector | None, size: int) -> FloatArray:
        """Read a vector, padded with zeros to `size` and on to a whole block. None is all zeros."""
        padded = np.zeros(round_up(size, BLOCK), np.float32)
        if vector:
            padded[: vector.size] = self.plan.tensors[vector.name].floats()
        return padded

    def biases(self, matrices: Group) -> FloatArray:
        """Lay the matrices' biases side by side, as their results lie, in a row for each expert."""
        rows = max((matrix.experts or 1) if matrix.bias else 1 for matrix in matrices)
        biases = np.hstack([self._bias(matrix, rows) for matrix in matrices])
        return np.broadcast_to(biases, (matrices[0].experts or 1, biases.shape[1]))

    def _bias(self, matrix: Matrix, rows: int) -> FloatArray:
        padded = np.zeros((rows, round_up(matrix.outputs, BLOCK)), np.float32)
        if matrix.bias:
            floats = self.plan.tensors[matrix.bias.name].floats()
            padded[:, : matrix.outputs] = floats.reshape(rows, matrix.outputs)
        return padded
