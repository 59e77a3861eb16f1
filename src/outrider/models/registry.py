"""Builds a decoder and its tensors from a checkpoint, or says why that cannot be done."""

import reprlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import ValidationError

from outrider.api.errors import ModelError
from outrider.models.binding import Naming, bind
from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.families import FAMILIES
from outrider.models.families.base import Family
from outrider.models.gguf_config import config_of_gguf
from outrider.models.inventory import Inventory
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.scaled_blocks import SCALED_SCHEMES
from outrider.weights.tensor import StoredTensor

AnyFamily = TypeVar("AnyFamily", bound=Family)

# These `model_type`s embed or rerank. GGUF calls the first four "bert", and the next "nomic-bert".
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "nomic_bert", "nomic-bert")


@dataclass(frozen=True)
class Model:
    """A decoder and its tensors, by the decoder's names. `family` is a key of `FAMILIES`."""

    family: str
    decoder: Decoder
    tensors: Mapping[str, StoredTensor]


def parse_config(name: str, config: Mapping[str, Any]) -> ModelConfig:
    return _family_of(name, config).config


def cannot_generate(name: str) -> str:
    return (
        f"{name} embeds or reranks, and cannot generate text; use it with `outrider serve`, "
        "LLM.embed or LLM.score"
    )


def _family_of(name: str, config: Mapping[str, Any]) -> Family:
    family, supported = config.get("model_type"), f"supported are {', '.join(FAMILIES)}"
    if family in ENCODERS:
        raise ModelError(cannot_generate(name))
    shown = reprlib.repr(family)
    if not isinstance(family, str) or family not in FAMILIES:
        own_code = ", and code that comes with a model is never run" * ("auto_map" in config)
        raise ModelError(f"{name} has the architecture {shown}{own_code}; {supported}")
    fields, known_fields = _text_fields(config), FAMILIES[family].model_fields
    if config.get("kv_lora_rank") and "kv_lora_rank" not in known_fields:
        raise ModelError(f"{name} has latent attention (MLA), which {shown} does not have here")
    if fields.get("is_causal") is False:
        raise ModelError(f"{name} has bidirectional attention, so it cannot continue a text")
    if fields.get("per_layer_config") and "per_layer_config" not in known_fields:
        raise ModelError(f"{name} has a per_layer_config, which is supported only for Gemma 4")
    return validated(name, FAMILIES[family], config)


def _text_fields(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Flatten a multimodal config, so that its text model's fields win."""
    text = config.get("text_config")
    return {**config, **text} if isinstance(text, Mapping) else config


def validated(name: str, family: type[AnyFamily], config: Mapping[str, Any]) -> AnyFamily:
    """Parse a config as a family, and turn any fault in it into a `ModelError`."""
    if method := _unsupported_quantization(family, config):
        raise ModelError(
            f"{name} is quantized with {method}, for another runtime; use it in FP8, NVFP4, AWQ, "
            "GPTQ or compressed-tensors, unquantized, or as a GGUF file, such as Q4_K_M"
        )
    with naming_faults_in_config(name):
        fields = family.model_validate(_text_fields(config))
        fields.config  # noqa: B018 (building it finds the fields that conflict)
        return fields


@contextmanager
def naming_faults_in_config(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f" is {reprlib.repr(problem['input'])}"
        reason = f"{'.'.join(map(str, problem['loc']))}{found}: {problem['msg']}"
        reason = reason if problem["loc"] else problem["msg"]
        raise ModelError(f"{name} has an unusable config: {reason}") from None
    except ValueError as error:
        raise ModelError(f"{name} has an unusable config: {error}") from None


def read_family(checkpoint: Checkpoint) -> tuple[str, Family]:
    """Return a checkpoint's `model_type`, and its config as that family."""
    config = config_of_gguf(checkpoint) if checkpoint.is_gguf else checkpoint.config
    family = _family_of(checkpoint.name, config).completed_by(checkpoint)
    return str(config.get("model_type")), family


def build_model(checkpoint: Checkpoint) -> Model:
    model_type, family = read_family(checkpoint)
    stored = checkpoint.tensors
    naming, checkpoint = family.naming_in(checkpoint), family.adapted(checkpoint)
    # As in transformers, an output matrix that the checkpoint holds wins over tying.
    tied = family.config.tied and "output.weight" not in naming.held_in(checkpoint)
    decoder, count = Decoder(replace(family.config, tied=tied)), family.num_hidden_layers
    mtp_layers = range(count, count + family.mtp_layers)
    weights = Inventory(decoder).weights()
    checkpoint = _without_empty_biases(checkpoint, stored, naming, weights)
    return Model(model_type, decoder, bind(checkpoint, naming, weights, mtp_layers))


def _without_empty_biases(
    checkpoint: Checkpoint,
    stored: Mapping[str, StoredTensor],
    naming: Naming,
    weights: Container[str],
) -> Checkpoint:
    """Drop the biases of zeros that AutoGPTQ saves with matrices that have no bias.

    `stored` has the matrices as they were before the family split or joined any.
    """

    def is_empty_bias(name: str) -> bool:
        matrix = stored.get(name.removesuffix(".bias") + ".weight")
        if not (matrix and matrix.type in SCALED_SCHEMES):
            return False
        if any(own in weights for own in naming.held_by(naming.address(name))):
            return False
        # On the hub each read is a request, and the model is built again after its download.
        return bool(checkpoint.missing_bytes) or not checkpoint.tensors[name].floats().any()

    kept = {name: each for name, each in checkpoint.tensors.items() if not is_empty_bias(name)}
    return replace(checkpoint, tensors=kept)


def _unsupported_quantization(family: type[Family], config: Mapping[str, Any]) -> str | None:
    match config:
        case {"quantization_config": {"quant_method": method}} if method in family.quantizations:
            return None
        case {"quantization_config": {"quant_method": str(method)}}:
            return "MXFP4" if method == "mxfp4" else reprlib.repr(method)
        case {"quantization": {"group_size": _}}:
            return "MLX"
    return "an unnamed method" if config.get("quantization_config") else None
