"""From a checkpoint's config to its architecture."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from outrider.core.errors import ModelError
from outrider.core.inventory import Inventory
from outrider.core.ops import Architecture
from outrider.models.llama import Llama, LlamaConfig
from outrider.weights.checkpoint import Checkpoint


def parse_config(name: str, config: Mapping[str, Any]) -> LlamaConfig:
    family = config.get("model_type")
    if family != "llama":
        raise ModelError(f"{name} has the architecture {family!r}; supported is 'llama'")
    if config.get("num_local_experts"):
        raise ModelError(f"{name} is a mixture of experts, which is not supported")
    if config.get("quantization_config"):
        raise ModelError(
            f"{name} is quantized for another runtime; use its unquantized weights or a GGUF file"
        )
    try:
        return LlamaConfig.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if field := ".".join(map(str, problem["loc"])):
            found = "" if problem["type"] == "missing" else f" is {reprlib.repr(problem['input'])}"
            reason = f"{field}{found}: {reason}"
        raise ModelError(f"{name} has an unusable config: {reason}") from None


def build_architecture(checkpoint: Checkpoint) -> Architecture:
    """The architecture, once the checkpoint is known to hold exactly its tensors."""
    architecture = Llama(parse_config(checkpoint.name, checkpoint.config), checkpoint.tensors)
    checkpoint.require(Inventory(architecture).shapes())
    return architecture
