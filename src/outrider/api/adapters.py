"""Says which LoRA adapters a request uses."""

import os
from dataclasses import dataclass

from outrider.api.errors import RequestError, refuse

# Pairs of an adapter's id, which is its place in the order of loading, and its scale.
AdapterScales = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class LoRARequest:
    """Asks for one adapter at full strength, with vLLM's fields.

    Attributes:
        lora_name: Only a label.
        lora_int_id: A new number makes a path that was loaded on request be read again.
        lora_path: A PEFT folder, a GGUF file or a hub id.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not (isinstance(self.lora_path, str | os.PathLike) and os.fspath(self.lora_path)):
            refuse("lora_path", "a path or a hub id", self.lora_path, RequestError)
