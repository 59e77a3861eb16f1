"""A LoRA adapter as its files describe it, whichever kind they are."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.weights.tensor import StoredTensor


class StoredPair(NamedTuple):
    """Adds `factor * b @ a` to a module's matrix. `a` is [rank, inputs], `b` [outputs, rank]."""

    a: StoredTensor
    b: StoredTensor
    factor: float


@dataclass(frozen=True, kw_only=True)
class StoredAdapter:
    name: str  # What the user called it.
    folder: Path
    pairs: Mapping[str, StoredPair]  # By the name of the base model's module.
    gguf_architecture: str | None = None  # None for a PEFT folder.
    base_model: str | None = None
    # PEFT also saves the frozen matrix of an adapted `lm_head`, which must be the base's.
    frozen: Mapping[str, StoredTensor] = field(default_factory=dict)
    fetch: Callable[[], "StoredAdapter"] | None = None  # Set while its weights are on the hub.


def paired(
    name: str,
    tensors: Iterable[StoredTensor],
    suffixes: tuple[str, str],
    factor_of: Callable[[str, int], float],
) -> dict[str, StoredPair]:
    """Find each module's A and B by their `suffixes`. `factor_of` takes a module and its rank."""
    halves: dict[str, dict[str, StoredTensor]] = {}
    for tensor in tensors:
        if not (suffix := next(filter(tensor.name.endswith, suffixes), None)):
            raise ModelError(
                f"{name} holds the tensor {tensor.name}, which is not half of a linear layer's "
                "LoRA pair and is not supported; merge the adapter into its base model"
            )
        halves.setdefault(tensor.name.removesuffix(suffix), {})[suffix] = tensor
    if not halves:
        raise ModelError(f"{name} holds no LoRA tensors")
    pairs = {}
    for module, found in halves.items():
        if missing := next((suffix for suffix in suffixes if suffix not in found), None):
            raise ModelError(f"{name} lacks the tensor {module}{missing}")
        a, b = (found[suffix] for suffix in suffixes)
        if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            raise ModelError(
                f"{name} adapts {module} with the shapes {list(a.shape)} and {list(b.shape)}; "
                "supported are [rank, inputs] and [outputs, rank], so no experts and no embedding"
            )
        pairs[module] = StoredPair(a, b, factor_of(module, a.shape[0]))
    return pairs
