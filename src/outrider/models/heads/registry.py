"""Builds a draft head and its tensors from a checkpoint, or says why it cannot be used."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from outrider.api.errors import ModelError
from outrider.models.binding import bind
from outrider.models.heads.assistant_config import AssistantConfig, build_assistant
from outrider.models.heads.block import BlockHead
from outrider.models.heads.config import HeadConfig, settings_in_config, settings_of
from outrider.models.heads.dflash_config import DFlash2Config, DFlashConfig
from outrider.models.heads.dspark_config import DSparkConfig
from outrider.models.heads.eagle_config import Eagle3Config
from outrider.models.heads.fit import HeadRequirements, HeadTarget, require_fit
from outrider.models.heads.kinds import HeadKind, kind_in_config, target_named_by
from outrider.models.heads.model import HeadModel
from outrider.models.heads.mtp_layers import build_mtp
from outrider.models.heads.readout import Readout, Tokens
from outrider.models.heads.self_taught import SelfTaughtConfig
from outrider.models.heads.self_taught_files import build_self_taught
from outrider.models.inventory import Inventory
from outrider.models.registry import parse_config, validated
from outrider.models.specs import Vector
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import TOKEN_MAP, StoredTensor

_CONFIGS: dict[HeadKind, type[HeadConfig]] = {
    "EAGLE-3": Eagle3Config,
    "DFlash": DFlashConfig,
    "DFlash2": DFlash2Config,
    "DSpark": DSparkConfig,
}
_OWN_MASK = "mask_embedding.pt"
_TOKEN_MAP = f"{TOKEN_MAP}.weight"


def check_config(name: str, config: Mapping[str, Any]) -> None:
    """Refuse an unusable config.json, whether of a head or of a whole model."""
    if (kind := kind_in_config(name, config)) == "Gemma 4 assistant":
        validated(name, AssistantConfig, config)
    elif kind == "self-taught":
        SelfTaughtConfig.read(name, config)
    elif kind:
        validated(name, _CONFIGS[kind], settings_in_config(config))
    else:
        parse_config(name, config)


def build_head(checkpoint: Checkpoint, kind: HeadKind, host: HeadTarget) -> HeadModel:
    if kind == "MTP":
        return build_mtp(checkpoint, host)
    if kind == "Gemma 4 assistant":
        return build_assistant(checkpoint, host)
    if kind == "self-taught":
        return build_self_taught(checkpoint, host)
    name = checkpoint.name
    config = validated(name, _CONFIGS[kind], settings_of(checkpoint))
    if _OWN_MASK in checkpoint.file_names:  # Without it, the head would load and draft badly.
        raise ModelError(
            f"{name} has a mask embedding of its own ({_OWN_MASK}), which is not supported"
        )
    naming = config.naming_in(checkpoint)
    checkpoint = replace(checkpoint, tensors=_tidied(checkpoint.tensors))
    held = naming.held_in(checkpoint)
    head = config.head(host.decoder, held)
    needs = HeadRequirements(
        width=config.target_hidden_size or config.hidden_size,
        borrowed_width=config.hidden_size if head.borrowed else None,
        layers=config.num_target_layers,
        aux_layers=head.aux_layers,
        vocab_size=config.vocab_size,
    )
    require_fit(name, needs, host, target_named_by(checkpoint))

    weights = Inventory.of_head(head).weights() | {m.name: m for m in config.readout_weights()}
    if config.is_reduced or _TOKEN_MAP in held:
        weights[_TOKEN_MAP] = Vector(_TOKEN_MAP, head.output.outputs)
    tensors = bind(checkpoint, naming, weights)
    if isinstance(head, BlockHead) and head.block.mask_token >= head.vocab_size:
        raise ModelError(f"{name}: its mask token {head.block.mask_token} has no embedding")
    readout = Readout(
        vocab_size=config.vocab_size,
        logit_count=head.output.outputs,
        tokens=_token_map(checkpoint, tensors.get(_TOKEN_MAP), config.vocab_size),
    )
    return HeadModel(
        kind, head, tensors, config.refine(readout, tensors), config.default_draft_tokens
    )


def _tidied(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename EAGLE's `midlayer` to layer 0, and flatten each convolution's base to a vector."""
    tidied = {}
    for name, tensor in tensors.items():
        name, shape = name.replace("midlayer.", "layers.0.", 1), tensor.shape
        is_a_base = len(shape) == 3 and "conv" in name and tensor.type in FLOAT_TYPES
        tidied[name] = replace(tensor, name=name, shape=(math.prod(shape),) if is_a_base else shape)
    return tidied


def _token_map(checkpoint: Checkpoint, d2t: StoredTensor | None, vocab_size: int) -> Tokens | None:
    if d2t is None:
        return None
    tokens = d2t.token_ids(checkpoint.name, vocab_size, as_offsets=not checkpoint.is_gguf)
    if len(np.unique(tokens)) < len(tokens):
        raise ModelError(f"{checkpoint.name}: {d2t.name} names a token twice")
    return tokens
