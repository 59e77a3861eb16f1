"""Checks the quantization that a folder declares, before any download."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json
from outrider.weights.folders.groups import GroupShape
from outrider.weights.listing import Listing

# Older versions of ModelOpt, AutoGPTQ and AutoAWQ leave config.json as it was, and write these.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
ACT_ORDER = "act-order, which scatters each group's inputs and is not supported"

_KEY = "quantization_config"
_USUAL_BLOCK = GroupShape(128, 128)
_SUBTRACTS_FROM_WORDS = re.compile(r"gptqmodel:([0-6]|7\.[0-7])\.")  # GPTQModel, up to 7.7.
_MODELOPT_ALGORITHMS = (
    *("NVFP4", "W4A16_NVFP4", "W8A16", "MXFP8"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES"),
)
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclass
class DeclaredQuantization:
    """What a config adds to the tensors' types and shapes, which otherwise speak for themselves."""

    groups: list[GroupShape] = field(default_factory=list)
    packed_bits: set[int] = field(default_factory=set)  # The widths of compressed-tensors' codes.
    # GPTQ's first version stores each zero point less one. Where a writer subtracts from whole
    # words, a zero point of 0 borrows from the next.
    gptq_version: Literal["v1", "v1 by words", "v2"] | None = None
    # For each kind of integers, whether it counts from the middle code, or None if that is unsaid.
    symmetries: set[bool | None] = field(default_factory=set)

    def require_zero_points(self, name: str, found: bool) -> None:
        if self.symmetries == {False} and not found:
            raise ModelError(f"{name} lacks the zero points that its config calls for")


def without_quantization(
    name: str, listing: Listing, config: Mapping[str, Any]
) -> tuple[dict[str, Any], DeclaredQuantization]:
    """Take out of the config a quantization that the tensors' readers handle for every family.

    Its unsupported variants are refused here. Other methods stay, for the family to judge.
    """
    reader = _SettingsReader(name)
    rest = reader.without_settings(config)
    for file, method in QUANTIZATION_FILES.items():
        # Where config.json speaks, the last two may be stale copies.
        is_needed = rest == config and _KEY not in config
        if file in listing.names and (is_needed or method == "modelopt"):
            settings = read_model_json(listing.folder / file)
            inner = settings.get("quantization", settings)
            reader.read({"quant_method": method} | (inner if isinstance(inner, dict) else {}))
    return rest, reader.declared


class _SettingsReader:
    def __init__(self, name: str) -> None:
        self.name, self.declared = name, DeclaredQuantization()

    def without_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        rest = dict(config)
        if isinstance(text := rest.get("text_config"), dict):
            rest["text_config"] = self.without_settings(text)
        for key in _KEY, "compression_config":  # compressed-tensors once used the second.
            if self.read(rest.get(key)):
                del rest[key]
        return rest

    def read(self, settings: Any) -> bool:
        """Check and note a method's settings. Say whether it is one of those that are read here."""
        match settings:
            case {"quant_method": "compressed-tensors"}:
                self._compressed_tensors(settings)
            case {"quant_method": "fp8" | "fbgemm_fp8" | "mxfp8"}:
                self._fp8(settings)
            case {"quant_method": "awq"}:
                self._awq(settings)
            case {"quant_method": "gptq"}:
                self._gptq(settings)
            case {"quant_method": str(method)} if method.startswith("modelopt"):
                self._modelopt(settings)
            case {"quant_algo": _}:
                self._modelopt(settings)
            case _:
                return False
        return True

    def _fp8(self, settings: Mapping[str, Any]) -> None:
        self._require("FP8", settings, fmt=("e4m3", "float8_e4m3fn"), expert_dtype=("fp8",))
        self._require("FP8", settings, store_dtype=("fp8",), scale_fmt=("float", "ue8m0"))
        self._note_block("FP8", settings.get("weight_block_size") or _USUAL_BLOCK)

    def _awq(self, settings: Mapping[str, Any]) -> None:
        self._require("AWQ", settings, bits=(4,), w_bit=(4,))
        for key in "version", "format":
            if str(settings.get(key) or "gemm").lower() != "gemm":
                self._refuse("AWQ", f"with {key} {reprlib.repr(settings[key])}")
        self._note_group("AWQ", settings.get("group_size", settings.get("q_group_size")))

    def _gptq(self, settings: Mapping[str, Any]) -> None:
        versions = "gptq", "gptq_v2"
        self._require("GPTQ", settings, bits=(4, 8), checkpoint_format=versions, format=versions)
        self._require("GPTQ", settings, is_marlin_format=(), rotation=(), adapter=())
        has_groups = self._note_group("GPTQ", settings.get("group_size"))
        if has_groups and settings.get("desc_act") and not settings.get("static_groups"):
            self._refuse("GPTQ", "with act-order (desc_act)")
        stated = {settings.get(key) for key in ("checkpoint_format", "format") if settings.get(key)}
        if len(stated) > 1:
            self._refuse("GPTQ", "with a checkpoint_format and a format that disagree")
        self._note_symmetry(None if settings.get("dynamic") else settings.get("sym"))
        if "gptq_v2" in stated:
            self.declared.gptq_version = "v2"
        else:
            by_words = _SUBTRACTS_FROM_WORDS.search(str(settings.get("meta")))
            self.declared.gptq_version = "v1 by words" if by_words else "v1"

    def _modelopt(self, settings: Mapping[str, Any]) -> None:
        for layer in _modelopt_layers(settings):
            algorithm = layer.get("quant_algo", "unnamed")  # With null, only the KV cache has any.
            if algorithm is not None and algorithm not in _MODELOPT_ALGORITHMS:
                self._refuse("ModelOpt", f"as {reprlib.repr(algorithm)}")
            if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
                side = layer.get("group_size")
                self._note_block("ModelOpt", (side, side) if side else _USUAL_BLOCK)

    def _compressed_tensors(self, settings: Mapping[str, Any]) -> None:
        writer, usual = "compressed-tensors", settings.get("format") or "unnamed"
        if settings.get("transform_config"):
            self._refuse(writer, "with a transform_config")
        match settings:
            case {"sparsity_config": {"format": sparse}} if sparse != "dense":
                self._refuse(writer, f"as {reprlib.repr(sparse)}")
        groups = settings.get("config_groups")
        for group in groups.values() if isinstance(groups, dict) else ():
            scheme = group if isinstance(group, dict) else {}
            weights = scheme.get("weights")
            if "weights" not in scheme or weights:  # Otherwise it is for activations alone.
                stored_as = scheme.get("format") or usual
                self._compressed_weights(stored_as, weights if isinstance(weights, dict) else {})
        if not groups and usual != "dense":
            self._compressed_weights(usual, {})

    def _compressed_weights(self, stored_as: object, weights: Mapping[str, Any]) -> None:
        writer = "compressed-tensors"
        if stored_as not in _COMPRESSED_FORMATS:
            self._refuse(writer, f"as {reprlib.repr(stored_as)}")
        self._require(writer, weights, num_bits=(4, 8), type=("int", "float"))
        if weights.get("actorder") in (True, "group", "dynamic"):
            self._refuse(writer, "with act-order (actorder)")
        if weights.get("type") != "float":
            self._note_symmetry(weights.get("symmetric"))
        if stored_as == "pack-quantized":
            self.declared.packed_bits |= {int(weights.get("num_bits") or n) for n in (4, 8)}
        if block := weights.get("block_structure"):
            self._note_block(writer, block)
        elif stored_as != "nvfp4-pack-quantized":
            self._note_group(writer, weights.get("group_size"))

    def _note_symmetry(self, stated: object) -> None:
        self.declared.symmetries.add(stated if isinstance(stated, bool) else None)

    def _note_group(self, writer: str, size: object) -> bool:
        """Note a size of groups, and say whether it is one, or stands for whole rows."""
        if has_groups := size not in (None, -1):
            self._note_block(writer, (1, size))
        return has_groups

    def _note_block(self, writer: str, shape: object) -> None:
        match shape:
            case [int(outputs), int(inputs)] if min(outputs, inputs) > 0 and inputs % 32 == 0:
                if (group := GroupShape(outputs, inputs)) not in self.declared.groups:
                    self.declared.groups.append(group)
            case _:
                raise ModelError(
                    f"{self.name} is quantized with {writer} in groups of {reprlib.repr(shape)} "
                    "outputs and inputs, but the inputs must be an integer, and a multiple of 32"
                )

    def _require(
        self, writer: str, settings: Mapping[str, Any], **allowed: tuple[object, ...]
    ) -> None:
        """Refuse any of these settings that is set, to a value that is not allowed."""
        for key, values in allowed.items():
            if (value := settings.get(key)) and value not in values:
                self._refuse(writer, f"with {key} {reprlib.repr(value)}")

    def _refuse(self, writer: str, how: str) -> NoReturn:
        raise ModelError(
            f"{self.name} is quantized by {writer} {how}, which is not supported; use another "
            "quantization of it, the unquantized model, or a GGUF file of it, such as Q4_K_M"
        )


def _modelopt_layers(settings: object) -> Iterator[Mapping[str, Any]]:
    match settings:
        case {"quant_algo": "MIXED_PRECISION", "quantized_layers": dict(layers)}:
            yield from (each if isinstance(each, dict) else {} for each in layers.values())
        case dict():
            yield settings
