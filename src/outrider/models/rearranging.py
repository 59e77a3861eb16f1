"""Replaces a module's stored tensors with views that have the shapes of the decoder's weights."""

import math
from dataclasses import replace
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.weights.tensor import StoredTensor, computed, in_pieces


class StoredModule(NamedTuple):
    """The `tensors` of a model whose names begin with `prefix`, to be replaced with views."""

    model: str
    prefix: str
    tensors: dict[str, StoredTensor]

    def take(self, name: str, *shape: int) -> StoredTensor:
        if not (tensor := self.tensors.pop(self.prefix + name, None)):
            raise ModelError(
                f"{self.model} lacks the tensor {self.prefix}{name}, which its config calls for"
            )
        tensor.require_shape(self.model, shape)
        return tensor

    def take_qkv(self, kind: str, rows: int, *rest: int) -> StoredTensor:
        """Take the queries', keys' and values' tensors, as one that has the rows of all."""
        parts = [self.take(f"{letter}_{kind}.weight", rows, *rest) for letter in "qkv"]
        first = parts[0]
        if odd := next((part for part in parts if part.type != first.type), None):
            raise ModelError(f"{self.model}: {odd.name} differs in type from {first.name}")
        read = in_pieces(rows * first.row_bytes, lambda part, at, n: parts[part].read(at, n))
        return replace(first, shape=(3 * rows, *rest), read=read)

    def put(self, name: str, tensor: StoredTensor) -> None:
        self.tensors[self.prefix + name] = replace(tensor, name=self.prefix + name)


def flattened(tensor: StoredTensor) -> StoredTensor:
    return computed(tensor.name, (math.prod(tensor.shape),), lambda: tensor.floats().ravel())
