"""Measures the memory of a model's largest pass, by running it on tensors that have none."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outrider.backends.interface import ModelPlan
from outrider.backends.model_runner import Capacity
from outrider.backends.torch import triton_kernels
from outrider.backends.torch.device import Device
from outrider.backends.torch.model_runner import LoadedHead, TorchRunner
from outrider.backends.torch.triton_kernels.launching import without_launching
from outrider.backends.torch.weights import DTYPES, DeviceWeights, TorchWeightPlan
from outrider.models.ops import DraftHead

_NOWHERE = torch.device("meta")


class _PeakMemory(TorchDispatchMode):  # type: ignore[misc]
    """Follows the bytes of the tensors that are made within it, and keeps their largest sum."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(
        self,
        op: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
    ) -> Any:
        result = op(*arguments, **named or {})
        for storage in _storages(result) - _storages([arguments, named]):
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def peak_bytes(plan: ModelPlan, rows: int, head: ModelPlan | None = None) -> int:
    """Return the most that a pass of `rows` holds at once, apart from weights and KV cache."""
    device = Device(place=_NOWHERE, kernels=triton_kernels, pads=True, has_graphs=False)
    own, fed = cast(TorchWeightPlan, plan.weights), None
    weights = DeviceWeights(own, _NOWHERE)
    if head:
        of_head = DeviceWeights(cast(TorchWeightPlan, head.weights), _NOWHERE, kv_source=weights)
        fed = LoadedHead(cast(DraftHead, head.architecture), of_head)
    with without_launching(), _PeakMemory() as memory:
        capacity = Capacity(rows=rows, positions=1, pages=0)
        TorchRunner(device, plan.architecture, weights, capacity, DTYPES[own.floats], fed)
    return memory.peak


def _storages(tree: object) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
