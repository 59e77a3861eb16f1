"""Notices a split model whose files come from different quantizations.

Only the first file describes the model, so the evidence is the tensors' types: in one
quantization, a matrix of a given role keeps its type from one file to the next.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from outrider.api.errors import ModelError
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

_NUMBER = re.compile(r"\.([0-9]{1,9})\.")
# llama-quantize gives these more bits in some layers than in others.
_VARYING_ROLES = (".attn_v.", ".attn_qkv.", ".ffn_down")


class _Matrices:
    """The types and the layers in which each role occurs."""

    def __init__(self) -> None:
        self.types = defaultdict[str, set[WeightType]](set)
        self.layers = defaultdict[str, set[str]](set)

    def add(self, tensors: Iterable[StoredTensor]) -> "_Matrices":
        for tensor in tensors:
            varies = any(role in tensor.name for role in _VARYING_ROLES)
            if (layer := _NUMBER.search(tensor.name)) and len(tensor.shape) > 1 and not varies:
                role = _NUMBER.sub(".#.", tensor.name)
                self.types[role].add(tensor.type)
                self.layers[role].add(layer[1])
        return self

    def count_layers(self, roles: Iterable[str]) -> int:
        return len({layer for role in roles for layer in self.layers[role]})

    def type_names(self, roles: Iterable[str]) -> str:
        return " and ".join(sorted({kind.name for role in roles for kind in self.types[role]}))


def require_one_quantization(
    files: Mapping[str, list[StoredTensor]], advice: str, least_layers: int = 1
) -> None:
    """Refuse a file in which most roles have other types than in all the files before it.

    The change must show in `least_layers` layers on each side.
    """
    earlier = _Matrices()
    for label, tensors in files.items():
        own = _Matrices().add(tensors)
        # Routers and other small matrices are float32 in every quantization.
        shared = [
            role
            for role, types in own.types.items()
            if role in earlier.types and types | earlier.types[role] != {WeightType.F32}
        ]
        changed = [role for role in shared if own.types[role].isdisjoint(earlier.types[role])]
        layers = min(own.count_layers(changed), earlier.count_layers(changed))
        if 2 * len(changed) > len(shared) and layers >= least_layers:
            raise ModelError(
                f"{label} holds {own.type_names(changed)} weights where the files before it hold "
                f"{earlier.type_names(changed)}, so they come from different versions of the "
                f"model. Download them all again; if the mix is intended, {advice}"
            )
        earlier.add(tensors)
