"""Opens the folder that PEFT's `save_pretrained` writes."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json
from outrider.weights.adapters.stored import StoredAdapter, paired
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.safetensors_file import read_safetensors
from outrider.weights.folders.torch_file import read_torch
from outrider.weights.listing import Listing
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_PREFIX, _FROZEN = "base_model.model.", ".base_layer.weight"
_MERGE = "merge it into its base model with PEFT's merge_and_unload"
# With any of these set, an adapter does more than add B @ A to linear layers.
_OTHER_KINDS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "invocation_string": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "biases",
    "bias": "biases",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained embeddings",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters, such as experts",
}
# Any other start, such as PiSSA's, OLoRA's or LoftQ's, also changes the base model's weights.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class _PeftConfig(BaseModel):
    """`fan_in_fan_out` is not here, since A and B have the same shapes either way."""

    model_config = ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    r: int = 8
    lora_alpha: Annotated[float, Field(gt=-1e9, lt=1e9)] = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, Annotated[float, Field(gt=-1e9, lt=1e9)]] | None = None


def weight_file_of(listing: Listing) -> str | None:
    return next((file for file in WEIGHT_FILES if file in listing.names), None)


def open_peft(name: str, listing: Listing) -> StoredAdapter:
    config = _read_config(name, listing)
    if not (weights := weight_file_of(listing)):
        raise ModelError(f"{name} has no {' or '.join(WEIGHT_FILES)} beside its {CONFIG_FILE}")
    ranks, alphas = _compiled(name, config.rank_pattern), _compiled(name, config.alpha_pattern)

    def factor_of(module: str, rank: int) -> float:
        if rank != (stated := _setting_for(module, ranks, config.r)):
            raise ModelError(f"{name}: {module} has rank {rank}, but {CONFIG_FILE} says {stated}")
        alpha = _setting_for(module, alphas, config.lora_alpha)
        return alpha / (math.sqrt(rank) if config.use_rslora else rank)

    read = read_torch if weights.endswith(".bin") else read_safetensors
    tensors = [_tensor(name, entry) for entry in read(listing.file(weights))]
    frozen = {t.name.removesuffix(_FROZEN): t for t in tensors if t.name.endswith(_FROZEN)}
    own = (tensor for tensor in tensors if not tensor.name.endswith(_FROZEN))
    return StoredAdapter(
        name=name,
        folder=listing.folder,
        pairs=paired(name, own, (".lora_A.weight", ".lora_B.weight"), factor_of),
        base_model=config.base_model_name_or_path,
        frozen=frozen,
    )


def _read_config(name: str, listing: Listing) -> _PeftConfig:
    fields = read_model_json(listing.folder / CONFIG_FILE, unique_keys=True)
    if (kind := fields.get("peft_type")) != "LORA":
        raise ModelError(f"{name} has the peft_type {reprlib.repr(kind)}; only LORA is supported")
    for key, feature in _OTHER_KINDS.items():
        if fields.get(key) and fields[key] != "none":
            raise ModelError(f"{name} sets {key}, and so needs {feature}: not supported; {_MERGE}")
    if str(start := fields.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise ModelError(
            f"{name} sets init_lora_weights to {reprlib.repr(start)}, which changes the base "
            "model's weights and is not supported; save it with PEFT's "
            f"path_initial_model_for_weight_conversion, or {_MERGE}"
        )
    try:
        return _PeftConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ModelError(f"{name} has an unusable config: {where}: {problem['msg']}") from None


def _compiled(name: str, patterns: Mapping[str, Any] | None) -> dict[re.Pattern[str], float]:
    try:
        return {re.compile(rf"(.*\.)?({key})"): value for key, value in (patterns or {}).items()}
    except (re.error, RecursionError, OverflowError) as error:
        raise ModelError(f"{name}: {CONFIG_FILE} has an invalid pattern: {error}") from None


def _setting_for(module: str, patterns: Mapping[re.Pattern[str], float], usual: float) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name wins."""
    return next((value for key, value in patterns.items() if key.fullmatch(module)), usual)


def _tensor(name: str, entry: FolderEntry) -> StoredTensor:
    if entry.dtype not in ("F32", "F16", "BF16"):
        raise ModelError(
            f"{name}: tensor {entry.name} has type {entry.dtype}; supported are F32, F16 and BF16"
        )
    own, kind = entry.name.removeprefix(_PREFIX), WeightType[entry.dtype]
    return StoredTensor(name=own, type=kind, shape=entry.shape, read=entry.read)
