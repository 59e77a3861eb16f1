"""The small layers after pooling. They take one row for each text, and so run on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import FloatArray
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class Dense:
    """The layer `weight @ x + bias`, and then perhaps tanh."""

    weight: StoredTensor
    bias: StoredTensor | None = None
    tanh: bool = False

    @classmethod
    def find(
        cls, model: str, tensors: Mapping[str, StoredTensor], module: str, inputs: int, tanh: bool
    ) -> "Dense":
        if not (weight := tensors.get(f"{module}.weight")):
            raise ModelError(f"{model} lacks the tensor {module}.weight")
        if len(weight.shape) == 1:  # GGUF drops a dimension of one.
            weight = weight.part(0, (1, *weight.shape))
        weight.require_shape(model, (weight.shape[0], inputs))
        if bias := tensors.get(f"{module}.bias"):
            bias.require_shape(model, weight.shape[:1])
        return cls(weight, bias, tanh)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def load(self) -> Callable[[FloatArray], FloatArray]:
        weight, bias = self.weight.floats(), self.bias.floats() if self.bias else np.float32(0)

        def apply(x: FloatArray) -> FloatArray:
            # Unlike BLAS, einsum starts no threads, and always adds in the same order.
            y: FloatArray = np.einsum("oi,i->o", weight, x) + bias
            return np.tanh(y) if self.tanh else y

        return apply
