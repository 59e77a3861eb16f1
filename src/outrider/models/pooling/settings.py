"""Reads how a model wants to be pooled: from sentence-transformers' files, or GGUF's metadata."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from gguf import PoolingType as GgufPooling
from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from outrider.api.config import PoolingType
from outrider.api.errors import ModelError
from outrider.models.gguf_config import unprefixed_metadata
from outrider.models.pooling.dense import Dense
from outrider.models.registry import naming_faults_in_config
from outrider.system.files import read_model_json, read_text
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders.safetensors_file import read_safetensors
from outrider.weights.folders.torch_file import read_torch
from outrider.weights.listing import local_file
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

_GGUF_POOLING: dict[object, PoolingType] = {
    GgufPooling.MEAN: "mean",
    GgufPooling.CLS: "cls",
    GgufPooling.LAST: "last",
}
# The first is the value of `pooling_mode`, and the second ends the name of the older boolean.
_MODES: dict[str, PoolingType] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    "lasttoken": "last",
}
_PIPELINES = re.compile(r"Transformer( LogitScore| Pooling( Dense)*( Normalize)?)?")

File = TypeVar("File", bound=BaseModel)


class Module(NamedTuple):
    kind: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    """What a model states, or else the usual. None leaves the choice to its architecture.

    Attributes:
        dense: The folders of the Dense modules that follow the pooling.
        pools_prompt: Whether the tokens of a prompt count in the pooling.
        sigmoid: Whether a reranker's logit is turned into a probability.
    """

    pooling: PoolingType | None = None
    dense: tuple[Path, ...] = ()
    normalize: bool = True
    dimensions: int | None = None
    max_length: int | None = None
    truncates_left: bool = False
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    sigmoid: bool = True


class _ModuleEntry(BaseModel):
    type: str
    path: str = Field("", pattern=r"^(\w[\w.-]*)?$")  # It must not lead out of the model's folder.


class _TransformerFile(BaseModel):
    max_seq_length: int | None = Field(None, gt=1)
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] | None = None
    module_output_name: str | None = None
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None

    def unsupported(self, embeds: bool) -> str | None:
        """Name a setting that would change the results, and that is not applied here."""
        if embeds and "message" in (self.modality_config or ()):
            return "a `message` modality, which puts each text through its chat template"
        if embeds and self.module_output_name not in (None, "token_embeddings"):
            return "module_output_name"
        keys = "processing_kwargs", "query_length", "document_length"
        return next((key for key in keys if getattr(self, key)), None)


class _ModelFile(BaseModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = Field(None, gt=0)
    activation_fn: str | None = None

    @model_validator(mode="after")
    def _has_its_default(self) -> "_ModelFile":
        if self.default_prompt_name not in (None, *(self.prompts or ())):
            raise ValueError("default_prompt_name is not one of its prompts")
        return self


class _PoolingFile(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    def modes(self) -> list[str]:
        if mode := self.pooling_mode:
            return [mode] if isinstance(mode, str) else mode
        prefix, flags = "pooling_mode_", (self.model_extra or {}).items()
        return [key.removeprefix(prefix) for key, on in flags if on and key.startswith(prefix)]


class _DenseFile(BaseModel):
    activation_function: Literal[
        "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
    ] = "torch.nn.modules.activation.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: Literal[False] = False


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """List the modules of modules.json, or none if the model has no such file."""
    if checkpoint.is_gguf or not (path := checkpoint.path / "modules.json").is_file():
        return []
    with naming_faults_in_config(str(path)):
        entries = RootModel[list[_ModuleEntry]].model_validate_json(read_text(path, ModelError))
    return [
        Module(re.sub(r"^sentence_transformers\..*\.", "", each.type), checkpoint.path / each.path)
        for each in entries.root
    ]


def gguf_pooling(checkpoint: Checkpoint) -> object:
    return unprefixed_metadata(checkpoint).get("pooling_type")


def read_settings(checkpoint: Checkpoint) -> PoolingSettings:
    if checkpoint.is_gguf:  # As in llama.cpp, only a decoder's score is a probability.
        is_bert = checkpoint.gguf_metadata.get("general.architecture") == "bert"
        stated = gguf_pooling(checkpoint)
        pooling = _GGUF_POOLING.get(stated) if isinstance(stated, int) else None
        return PoolingSettings(pooling=pooling, sigmoid=not is_bert)
    folder, modules = checkpoint.path, read_modules(checkpoint)
    kinds = [module.kind for module in modules]
    if modules and not _PIPELINES.fullmatch(" ".join(kinds)):
        raise ModelError(
            f"{checkpoint.name} has the modules {reprlib.repr(kinds)}; supported are a "
            "Transformer, Pooling, any Dense modules and Normalize, in that order"
        )
    transformer = _parsed(folder / "sentence_bert_config.json", _TransformerFile)
    if setting := transformer.unsupported(embeds="Pooling" in kinds):
        where = f"{checkpoint.name}'s sentence_bert_config.json"
        raise ModelError(f"{where} has a setting that is not supported: {setting}")
    path = folder / "tokenizer_config.json"
    tokenizer = read_model_json(path) if path.is_file() else {}
    model = _parsed(folder / "config_sentence_transformers.json", _ModelFile)
    pooler = (
        _parsed(modules[1].folder / "config.json", _PoolingFile, True)
        if "Pooling" in kinds
        else None
    )
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    return PoolingSettings(
        pooling=_pooling_type(checkpoint.name, pooler.modes()) if pooler else None,
        dense=tuple(module.folder for module in modules if module.kind == "Dense"),
        normalize="Normalize" in kinds or not pooler,
        dimensions=model.truncate_dim,
        max_length=transformer.max_seq_length or _tokenizer_limit(tokenizer),
        truncates_left=tokenizer.get("truncation_side") == "left",
        lower_case=bool(transformer.do_lower_case),
        prompts=prompts,
        default_prompt=model.default_prompt_name,
        pools_prompt=not pooler or pooler.include_prompt,
        sigmoid=_has_sigmoid(checkpoint, model.activation_fn),
    )


def read_dense(folder: Path, inputs: int) -> Dense:
    activation = _parsed(folder / "config.json", _DenseFile, required=True).activation_function
    if (path := folder / "pytorch_model.bin").is_file() and not any(folder.glob("*.safetensors")):
        entries = read_torch(local_file(path))
    else:
        entries = read_safetensors(local_file(path := folder / "model.safetensors"))
    floats = {kind.name: kind for kind in FLOAT_TYPES}
    tensors = {
        name: StoredTensor(name=name, type=WeightType[dtype], shape=shape, read=read)
        for name, dtype, shape, read in entries
        if dtype in floats and shape and 0 not in shape
    }
    return Dense.find(str(path), tensors, "linear", inputs, tanh=activation.endswith("Tanh"))


def _parsed(path: Path, kind: type[File], required: bool = False) -> File:
    with naming_faults_in_config(str(path)):
        return kind.model_validate(read_model_json(path) if required or path.is_file() else {})


def _pooling_type(model: str, modes: list[str]) -> PoolingType:
    if len(modes) != 1 or modes[0] not in _MODES:
        raise ModelError(
            f"{model} has the pooling modes {reprlib.repr(modes)}; "
            "supported is one of mean, cls and lasttoken"
        )
    return _MODES[modes[0]]


def _tokenizer_limit(tokenizer_config: Mapping[str, Any]) -> int | None:
    limit = tokenizer_config.get("model_max_length")
    return limit if isinstance(limit, int) and limit > 1 else None


def _has_sigmoid(checkpoint: Checkpoint, stated: Any) -> bool:
    """Find a cross-encoder's activation, in each place where sentence-transformers has kept it."""
    section = checkpoint.config.get("sentence_transformers")
    stated = stated or (section.get("activation_fn") if isinstance(section, dict) else None)
    stated = stated or checkpoint.config.get("sbert_ce_default_activation_function")
    if (name := str(stated or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ModelError(
            f"{checkpoint.name} scores with the activation {reprlib.repr(name)}; "
            "supported are Sigmoid and Identity"
        )
    return name == "Sigmoid"
