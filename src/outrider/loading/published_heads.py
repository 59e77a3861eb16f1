"""Lists the draft heads that are published for well-known models, by the model's exact name."""

import re
from typing import NamedTuple

from outrider.weights.checkpoint import Checkpoint


class _Heads(NamedTuple):
    eagle3: str | None = None
    dflash: str | None = None


def _red_hat(model: str, method: str = "eagle3") -> str:
    return f"RedHatAI/{model}-speculator.{method}"


_HEADS = {
    "Llama-3.1-8B-Instruct": _Heads(
        _red_hat("Llama-3.1-8B-Instruct"), "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"
    ),
    "Llama-3.3-70B-Instruct": _Heads(_red_hat("Llama-3.3-70B-Instruct")),
    "DeepSeek-R1-Distill-Llama-8B": _Heads("yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B"),
    "Qwen3-1.7B": _Heads("AngelSlim/Qwen3-1.7B_eagle3"),
    "Qwen3-4B": _Heads("AngelSlim/Qwen3-4B_eagle3", "z-lab/Qwen3-4B-DFlash-b16"),
    "Qwen3-14B": _Heads(_red_hat("Qwen3-14B")),
    "Qwen3-32B": _Heads(_red_hat("Qwen3-32B")),
    "Qwen3-30B-A3B": _Heads("AngelSlim/Qwen3-a3B_eagle3", _red_hat("Qwen3-30B-A3B", "dflash")),
    "Qwen3-Coder-30B-A3B-Instruct": _Heads(
        "lmsys/SGLang-EAGLE3-Qwen3-Coder-30B-A3B-Instruct-SpecForge",
        "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    ),
    "Qwen3.8-27B": _Heads(dflash="z-lab/Qwen3.8-27B-DFlash2"),
    "gemma-4-26B-A4B-it": _Heads(_red_hat("gemma-4-26B-A4B-it")),
    **{
        model: _Heads(_red_hat(model), _red_hat(model, "dflash"))
        for model in ("Qwen3-8B", "Qwen3-30B-A3B-Instruct-2507", "gemma-4-31B-it")
    },
    **{
        model: _Heads(_red_hat(model), f"z-lab/{model}-DFlash")
        for model in ("gpt-oss-20b", "gpt-oss-120b")
    },
    **{
        f"Qwen{model}": _Heads(dflash=f"z-lab/Qwen{model}-DFlash")
        for model in ("3.5-4B", "3.5-9B", "3.5-27B", "3.5-35B-A3B", "3.6-27B", "3.6-35B-A3B")
    },
}
_BY_LOWER_CASE = {name.lower(): heads for name, heads in _HEADS.items()}
# Converters put the first owner before a model's name, and its format and part after it.
_DECORATED = re.compile(
    r"(?:(?:qwen|openai|google|meta-llama|deepseek-ai)_|meta-)*(?P<model>.+?)"
    r"(?:[-.](?:gguf|ud|i?q\d\w*|b?f16|f32|mxfp4\w*|\d{5}-of-\d{5}))*"
)


def published_heads_for(checkpoint: Checkpoint, on_gpu: bool) -> list[str]:
    """Return the hub ids of the heads for this very model, the best for the device first.

    A head suits one fine-tune, so this goes by name. DFlash drafts a whole block in each pass,
    which pays where rows are cheap, and EAGLE-3 does better on a processor.
    """
    name = checkpoint.path.name
    if checkpoint.is_from_the_hub or checkpoint.path.parent.name == "snapshots":
        name = checkpoint.name.partition(":")[0].rpartition("/")[2]
    plain = _DECORATED.fullmatch(name.lower())
    heads = _BY_LOWER_CASE.get(plain["model"] if plain else "", _Heads())
    return [head for head in (heads[::-1] if on_gpu else heads) if head]
