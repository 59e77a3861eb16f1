"""Builds a decoder that gives hidden states, as Qwen3's embedders and rerankers need."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from outrider.api.errors import ModelError
from outrider.models.decoder import Decoder
from outrider.models.ops import Ops, Tensor
from outrider.models.pooling.dense import Dense
from outrider.models.registry import build_model
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor, computed

_CLASSIFIERS = ("score", "cls.output")  # in a folder, and in a GGUF file


@dataclass(frozen=True)
class HeadlessDecoder(Decoder):
    """A decoder whose output rows are its final hidden states."""

    def _logits(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return x


def build_decoder(checkpoint: Checkpoint) -> tuple[HeadlessDecoder, dict[str, StoredTensor]]:
    own_code = checkpoint.config.get("auto_map")
    if isinstance(own_code, dict) and "AutoModel" in own_code:
        raise ModelError(
            f"{checkpoint.name} pools with code of its own (auto_map), which is never run"
        )
    body = {k: v for k, v in checkpoint.tensors.items() if k.rpartition(".")[0] not in _CLASSIFIERS}
    # An embedder may have no output matrix, whatever its config says. One that is there still wins.
    config = {**checkpoint.config, "tie_word_embeddings": True}
    model = build_model(replace(checkpoint, tensors=body, config=config))
    return HeadlessDecoder(model.decoder.config), dict(model.tensors)


def find_yes_or_no(
    checkpoint: Checkpoint, output: StoredTensor, token_named: Callable[[str], int | None]
) -> Dense:
    """Return a layer that gives the logit of "yes" less that of "no"."""
    name, (vocab_size, width) = checkpoint.name, output.shape
    if module := next((m for m in _CLASSIFIERS if f"{m}.weight" in checkpoint.tensors), None):
        stored = Dense.find(name, checkpoint.tensors, module, width, tanh=False)
        if stored.outputs != 2 or not checkpoint.is_gguf:
            return stored
        yes, no = (stored.weight.part(row, (1, width)) for row in (0, 1))
    else:
        tokens = [t for t in map(token_named, ("yes", "no")) if t is not None and t < vocab_size]
        if len(tokens) < 2:
            raise ModelError(f"{name} cannot rerank, since it has no tokens for yes and no")
        yes, no = (output.part(token, (1, width)) for token in tokens)
    return Dense(computed("score", (1, width), lambda: yes.floats() - no.floats()))
