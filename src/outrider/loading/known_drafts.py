"""Lists the small models that draft for the larger ones of their series."""

from collections.abc import Collection
from dataclasses import dataclass

from outrider.models.registry import Model
from outrider.weights.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class _Series:
    """Describes a series of models that share a vocabulary, and names their draft model.

    Attributes:
        shapes: The hidden size and layers of each member that gains from a draft. One with under
            three times the draft's weights is left out, since the draft would use up the gain.
        context: The context length, if that is needed to tell it from another series.
        tuned: The EOS token of the instruction-tuned members, and their draft model.
    """

    families: Collection[str]
    vocab_sizes: Collection[int]
    shapes: Collection[tuple[int, int]]
    context: int | None = None
    draft: str
    tuned: tuple[int, str] | None = None


_SERIES = (
    _Series(
        families=["llama"],
        vocab_sizes=[49152],
        shapes=[(2048, 24)],
        draft="HuggingFaceTB/SmolLM2-135M",
        tuned=(2, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ),
    _Series(  # Llama 2
        families=["llama"],
        vocab_sizes=[32000],
        shapes=[(4096, 32), (5120, 40), (8192, 80)],
        context=4096,
        draft="TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    ),
    _Series(  # Llama 3.1 and 3.3. Llama 3's special tokens differ.
        families=["llama"],
        vocab_sizes=[128256],
        shapes=[(4096, 32), (8192, 80)],
        context=131072,
        draft="meta-llama/Llama-3.2-1B",
        tuned=(128009, "meta-llama/Llama-3.2-1B-Instruct"),
    ),
    _Series(
        families=["qwen2"],
        vocab_sizes=[151936, 152064],
        shapes=[(2048, 36), (3584, 28), (5120, 48), (5120, 64), (8192, 80)],
        draft="Qwen/Qwen2.5-0.5B",
        tuned=(151645, "Qwen/Qwen2.5-0.5B-Instruct"),
    ),
    _Series(
        families=["qwen3", "qwen3_moe"],
        vocab_sizes=[151936],
        shapes=[(2560, 36), (4096, 36), (5120, 40), (5120, 64), (2048, 48), (4096, 94)],
        draft="Qwen/Qwen3-0.6B-Base",
        tuned=(151645, "Qwen/Qwen3-0.6B"),
    ),
    _Series(  # Tuned models state the same EOS token as base ones, and are far more common.
        families=["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
        vocab_sizes=[248320],
        shapes=[(2560, 32), (4096, 32), (5120, 64), (2048, 40), (3072, 48), (4096, 60)],
        draft="Qwen/Qwen3.5-0.8B",
    ),
    _Series(
        families=["granite"],
        vocab_sizes=[49152],
        shapes=[(2048, 40), (4096, 40)],
        draft="ibm-granite/granite-3.1-1b-a400m-base",
    ),
    _Series(  # Granite's tuned models have more tokens.
        families=["granite"],
        vocab_sizes=[49155, 49159],
        shapes=[(2048, 40), (4096, 40)],
        draft="ibm-granite/granite-3.1-1b-a400m-instruct",
    ),
    _Series(
        families=["gpt2"],
        vocab_sizes=[50257],
        shapes=[(1024, 24), (1280, 36), (1600, 48)],
        draft="distilbert/distilgpt2",
    ),
    _Series(
        families=["opt"],
        vocab_sizes=[50272],
        shapes=[(2048, 24), (2560, 32), (4096, 32), (5120, 40), (7168, 48), (9216, 64)],
        draft="facebook/opt-125m",
    ),
)


def known_draft_for(model: Model, checkpoint: Checkpoint) -> str | None:
    """Return the hub id of a draft model for this model, or None if none is known to help.

    It goes by shape, which survives renaming, conversion and fine-tuning.
    """
    config = model.decoder.config
    for series in _SERIES:
        if (
            model.family in series.families
            and config.vocab_size in series.vocab_sizes
            and (config.hidden_size, len(config.layers)) in series.shapes
            and series.context in (None, config.max_positions)
        ):
            if series.tuned and series.tuned[0] in _stated_ends(checkpoint):
                return series.tuned[1]
            return series.draft
    return None


def _stated_ends(checkpoint: Checkpoint) -> list[object]:
    """Return the config's EOS tokens. A base model's tokenizer may also list the chat markers."""
    stated = checkpoint.config.get("eos_token_id")
    ends = checkpoint.gguf_metadata.get("tokenizer.ggml.eos_token_id", stated)
    return ends if isinstance(ends, list) else [ends]
