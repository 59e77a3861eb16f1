"""Checks the quantization that ModelOpt or compressed-tensors declares, before any download."""

import reprlib
from collections.abc import Mapping
from typing import Any

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json
from outrider.weights.listing import Listing

MODELOPT_FILE = "hf_quant_config.json"

_KEY = "quantization_config"
_SUPPORTED = {"NVFP4", "W4A16_NVFP4", "nvfp4-pack-quantized"}


def without_quantization(name: str, listing: Listing, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config less a quantization that its tensors' reader handles for every family.

    These two writers' other formats are refused here. Other methods stay, for the family to judge.
    """
    if MODELOPT_FILE in listing.names:
        settings = read_model_json(listing.folder / MODELOPT_FILE)
        _require_supported(name, "ModelOpt", _algorithms(settings.get("quantization", settings)))
    return _checked(name, config)


def _checked(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(config)
    if isinstance(text := rest.get("text_config"), dict):
        rest["text_config"] = _checked(name, text)
    match rest.get(_KEY):
        case {"quant_method": "compressed-tensors"}:
            _require_supported(name, "compressed-tensors", _formats(rest.pop(_KEY)))
        case {"quant_method": "modelopt" | "modelopt_fp4" | "modelopt_mixed"} | {"quant_algo": _}:
            _require_supported(name, "ModelOpt", _algorithms(rest.pop(_KEY)))
    return rest


def _algorithms(settings: object) -> list[object]:
    """List ModelOpt's formats. With none, it has quantized only the KV cache."""
    match settings:
        case {"quant_algo": "MIXED_PRECISION", "quantized_layers": dict(layers)}:
            return [each for layer in layers.values() for each in _algorithms(layer)]
        case {"quant_algo": algorithm}:
            return [] if algorithm is None else [algorithm]
    return ["unnamed"]


def _formats(settings: Mapping[str, Any]) -> list[object]:
    """List compressed-tensors' formats, and whatever else changes the meaning of its weights."""
    usual, groups = settings.get("format") or "unnamed", settings.get("config_groups")
    formats = [
        (isinstance(group, dict) and group.get("format")) or usual
        for group in (groups.values() if isinstance(groups, dict) and groups else [None])
    ]
    match settings:
        case {"transform_config": transforms} if transforms:
            formats.append("transform_config")
        case {"sparsity_config": {"format": sparse}} if sparse != "dense":
            formats.append(sparse)
    return formats


def _require_supported(name: str, writer: str, formats: list[object]) -> None:
    for each in formats:
        if not isinstance(each, str) or each not in _SUPPORTED:
            raise ModelError(
                f"{name} is quantized with {writer} as {reprlib.repr(each)}, and of its formats "
                "only plain NVFP4 is supported; use that, the unquantized model, or a GGUF file "
                "of it, such as Q4_K_M"
            )
