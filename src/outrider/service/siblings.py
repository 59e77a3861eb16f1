"""Known small models that draft well for a larger one of their family."""

from dataclasses import dataclass

from outrider.weights.checkpoint import Checkpoint

_SHAPE_FIELDS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")


@dataclass(frozen=True, kw_only=True)
class _Family:
    """
    Attributes:
        targets: The `_SHAPE_FIELDS` of each member that is worth a draft. A member under three
            times the draft's size is left out: the draft's passes would use up the gain.
        end_of_turn: The token that ends the replies of instruction-tuned members only.
    """

    targets: tuple[tuple[int, int, int, int], ...]
    end_of_turn: int
    base: str
    instruct: str


_FAMILIES = (
    _Family(
        targets=((49152, 2048, 24, 8192),),  # 1.7B
        end_of_turn=2,
        base="HuggingFaceTB/SmolLM2-135M",
        instruct="HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    # Llama 3.1 and 3.3. The context tells them from Llama 3, whose special tokens differ.
    _Family(
        targets=(
            (128256, 4096, 32, 131072),  # 8B
            (128256, 8192, 80, 131072),  # 70B
        ),
        end_of_turn=128009,
        base="meta-llama/Llama-3.2-1B",
        instruct="meta-llama/Llama-3.2-1B-Instruct",
    ),
)


def sibling_of(checkpoint: Checkpoint) -> str | None:
    """The hub id of a draft for this model, or None if none is known to be worth its time.

    It goes by shape, which survives renaming, conversion and fine-tuning. A fine-tune may have
    changed tokens, so the caller must still compare vocabularies.
    """
    config = checkpoint.config
    if config.get("model_type") != "llama":
        return None
    shape = tuple(config.get(field) for field in _SHAPE_FIELDS)
    ends = checkpoint.gguf_metadata.get("tokenizer.ggml.eos_token_id", config.get("eos_token_id"))
    for family in _FAMILIES:
        if shape in family.targets:
            tuned = family.end_of_turn in (ends if isinstance(ends, list) else [ends])
            return family.instruct if tuned else family.base
    return None
