"""Tells which kind of draft head a checkpoint holds, if any."""

import reprlib
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from outrider.api.errors import ModelError
from outrider.models.heads import self_taught
from outrider.weights.checkpoint import Checkpoint

HeadKind = Literal[
    "EAGLE-3", "DFlash", "DFlash2", "DSpark", "MTP", "Gemma 4 assistant", "self-taught"
]

# A key is a part of the architecture's name, or the whole of `speculators_model_type`.
_KINDS: dict[str, HeadKind] = {
    "eagle3": "EAGLE-3",
    "dspark": "DSpark",
    "dflash2": "DFlash2",
    "dflash": "DFlash",
}
# These are `model_type`s, and a GGUF architecture.
_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant")
# These are parts of an architecture's name. DeepSpec builds its Gemma heads of Gemma's own layers.
_OTHER_HEADS = {
    "medusa": "Medusa",
    "gemma4dspark": "DSpark or DFlash with Gemma 4's layers",
    "gemma4eagle3": "EAGLE-3 with Gemma 4's layers",
}


def kind_in_config(name: str, config: Mapping[str, Any]) -> HeadKind | None:
    """Return the kind of head that a config describes, and refuse an unsupported kind."""
    if stated := config.get("speculators_model_type"):
        return _KINDS.get(str(stated)) or _refuse(name, reprlib.repr(stated))
    if config.get("model_type") == self_taught.MODEL_TYPE:
        return "self-taught"
    if config.get("model_type") in _ASSISTANTS:
        return "Gemma 4 assistant"
    match config:
        case {"medusa_num_heads": _}:
            architecture = "medusa"
        case {"architectures": [str(first), *_], "dflash_config": _}:
            architecture = f"{first.lower()} dflash"
        case {"dflash_config": _}:
            architecture = "dflash"
        case {"architectures": [str(first), *_]}:
            architecture = first.lower()
        case _:
            architecture = ""
    if other := next((other for other in _OTHER_HEADS if other in architecture), None):
        _refuse(name, _OTHER_HEADS[other])
    named = next((kind for part, kind in _KINDS.items() if part in architecture), None)
    # EAGLE's authors call theirs a LlamaForCausalLM.
    return named or ("EAGLE-3" if "draft_vocab_size" in config else None)


def kind_of(checkpoint: Checkpoint) -> HeadKind | None:
    """Return the kind of head, or None for a whole model, even one that has MTP layers too."""
    name, tensors = checkpoint.name, checkpoint.tensors
    if checkpoint.is_gguf:
        architecture = str(checkpoint.gguf_metadata.get("general.architecture"))
        if architecture == "dspark" or any("markov" in tensor for tensor in tensors):
            _refuse(name, "DSpark in a GGUF file")
        kind = "Gemma 4 assistant" if architecture in _ASSISTANTS else _KINDS.get(architecture)
        if not kind and not any(tensor.startswith("blk.0.") for tensor in tensors):
            return "MTP" if any(".nextn." in tensor for tensor in tensors) else None
    elif not (kind := kind_in_config(name, checkpoint.config)) and "fc.weight" in tensors:
        is_eagle3 = any(tensor.endswith(".hidden_norm.weight") for tensor in tensors)
        return "EAGLE-3" if is_eagle3 else _refuse(name, "EAGLE-1 or EAGLE-2")
    return "DFlash2" if kind == "DFlash" and any("selector" in each for each in tensors) else kind


def target_named_by(checkpoint: Checkpoint) -> str | None:
    match checkpoint.config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}} if name:
            return name
    return None


def _refuse(name: str, kind: str) -> NoReturn:
    raise ModelError(
        f"{name} is a draft head of the kind {kind}; supported are EAGLE-3, DFlash, DFlash2, "
        "DSpark, Gemma 4's assistants, and the MTP layers inside a model's own files"
    )
