"""Finds a folder's quantized modules, and joins the tensors of each into one `weight`.

A module is judged by its tensors, since published configs misstate which modules are quantized.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.weights.folders import nvfp4
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.tensor import StoredTensor


class _ModuleFormat(NamedTuple):
    label: str
    dtypes: Mapping[str, str]  # The module's tensors, in the order in which `join` takes them.
    join: Callable[..., StoredTensor]


_FORMATS = (
    _ModuleFormat(
        "ModelOpt's NVFP4",
        {"weight": "U8", "weight_scale": "F8_E4M3", "weight_scale_2": "F32"},
        partial(nvfp4.joined, divides=False),
    ),
    _ModuleFormat(
        "compressed-tensors' NVFP4",
        {"weight_packed": "U8", "weight_scale": "F8_E4M3", "weight_global_scale": "F32"},
        partial(nvfp4.joined, divides=True),
    ),
)
_PARTS = {part for each in _FORMATS for part in each.dtypes}
# Other runtimes round activations and the KV cache with these. Ours take their scales as they run.
_UNUSED = (
    *(".input_scale", ".input_global_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)


def is_unused(entry: FolderEntry) -> bool:
    return entry.name.endswith(_UNUSED)


def is_quantized_part(entry: FolderEntry) -> bool:
    part = entry.name.rpartition(".")[2]
    return entry.dtype == "U8" if part == "weight" else part in _PARTS


def joined(label: str, entries: Iterable[FolderEntry]) -> list[StoredTensor]:
    """Join each module's tensors, which may come from different shards."""
    modules = defaultdict[str, dict[str, FolderEntry]](dict)
    for entry in entries:
        module, _, part = entry.name.rpartition(".")
        modules[module][part] = entry
    try:
        return [_weight(module, parts) for module, parts in modules.items()]
    except ModelError as error:
        raise ModelError(f"{label}: {error}") from None


def _weight(module: str, parts: Mapping[str, FolderEntry]) -> StoredTensor:
    found = {part: entry.dtype for part, entry in parts.items()}
    nearest = max(_FORMATS, key=lambda each: len(each.dtypes.keys() & found.keys()))
    if found != nearest.dtypes:
        raise ModelError(
            f"{module} has the quantized tensors {_listed(found)}, "
            f"but {nearest.label} needs {_listed(nearest.dtypes)}"
        )
    return nearest.join(f"{module}.weight", *(parts[part] for part in nearest.dtypes))


def _listed(dtypes: Mapping[str, str]) -> str:
    return ", ".join(f"{part} ({dtype})" for part, dtype in sorted(dtypes.items()))
