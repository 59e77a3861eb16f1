"""Replaces a module's stored tensors with views that have the shapes of the decoder's weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.models.row_order import joined
from outrider.weights.tensor import StoredTensor, computed


class StoredModule(NamedTuple):
    """The `tensors` of a model whose names begin with `prefix`, to be replaced with views.

    `spellings` has this checkpoint's name for each module that goes by another here.
    """

    model: str
    prefix: str
    tensors: dict[str, StoredTensor]
    spellings: Mapping[str, str] = {}

    def stored_name(self, name: str) -> str:
        module, dot, kind = name.partition(".")
        return self.prefix + self.spellings.get(module, module) + dot + kind

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        name = self.stored_name(name)
        if not (tensor := self.tensors.pop(name, None)):
            raise ModelError(f"{self.model} lacks the tensor {name}, which its config calls for")
        tensor.require_shape(self.model, shape)
        return tensor

    def take_joined(self, names: Iterable[str], rows: int, *rest: int) -> StoredTensor:
        """Take several tensors of one shape, as one that has the rows of all."""
        parts = [self.take(name, rows, *rest) for name in names]
        first = parts[0]
        if odd := next((part for part in parts if part.type != first.type), None):
            raise ModelError(f"{self.model}: {odd.name} differs in type from {first.name}")
        return joined(parts)

    def put(self, name: str, tensor: StoredTensor) -> None:
        name = self.stored_name(name)
        self.tensors[name] = replace(tensor, name=name)


def flattened(tensor: StoredTensor) -> StoredTensor:
    return computed(tensor.name, (math.prod(tensor.shape),), lambda: tensor.floats().ravel())
