"""Finds an architecture's weights and state by running it, so that nothing is declared twice."""

from collections.abc import Sequence

from outrider.core.ops import Architecture, Attention, Matrix, Vector

Group = tuple[Matrix, ...]


class Inventory:
    """An `Ops` that computes nothing and notes what it is asked to use, in order of use."""

    def __init__(self, architecture: Architecture) -> None:
        self.tables: list[Matrix] = []
        self.groups: list[Group] = []
        self.vectors: list[Vector] = []
        self.attention: list[Attention] = []
        architecture.forward(self)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that the checkpoint must hold."""
        matrices = self.tables + [matrix for group in self.groups for matrix in group]
        shapes: dict[str, tuple[int, ...]] = {m.name: (m.outputs, m.inputs) for m in matrices}
        return shapes | {vector.name: (vector.size,) for vector in self.vectors}

    def embed(self, table: Matrix) -> None:
        self.tables.append(table)

    def rms_norm(self, x: None, weight: Vector, epsilon: float) -> None:
        self.vectors.append(weight)

    def linear(self, x: None, matrix: Matrix, residual: None = None) -> None:
        self.linears(x, matrix)

    def linears(self, x: None, *matrices: Matrix) -> Sequence[None]:
        self.groups.append(matrices)
        self.vectors += [matrix.bias for matrix in matrices if matrix.bias]
        return [None] * len(matrices)

    def attend(self, queries: None, keys: None, values: None, layer: Attention) -> None:
        self.attention.append(layer)

    def swiglu(self, gate: None, up: None) -> None:
        pass

    def output_rows(self, x: None) -> None:
        pass
