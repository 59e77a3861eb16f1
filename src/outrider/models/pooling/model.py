"""Builds a model that embeds or reranks from a checkpoint, or says why that cannot be done."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from outrider.api.config import PoolingType
from outrider.api.errors import ConfigError, ModelError
from outrider.models.families import FAMILIES
from outrider.models.pooling.bert import build_encoder, find_classifier
from outrider.models.pooling.decoder import HeadlessDecoder, build_decoder, find_yes_or_no
from outrider.models.pooling.dense import Dense
from outrider.models.pooling.encoder import Encoder
from outrider.models.pooling.settings import PoolingSettings, read_dense, read_settings
from outrider.models.pooling.task import (
    PoolingTask,
    architecture_of,
    is_named_qwen3_reranker,
    stated_task,
)
from outrider.models.registry import ENCODERS
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

# The start of the question that Qwen3-Reranker was trained on, which its templates hold.
QWEN3_QUESTION = "Judge whether the Document meets the requirements"


@dataclass(frozen=True, kw_only=True)
class PoolingModel:
    """A network, the pooling of its hidden states, and the `head` of layers that follows that.

    `dimensions` counts the features of the result, of which a reranker has one.
    """

    task: PoolingTask
    network: Encoder | HeadlessDecoder
    tensors: Mapping[str, StoredTensor]
    pooling: PoolingType
    head: Sequence[Dense]
    dimensions: int
    settings: PoolingSettings


def build_pooling_model(
    checkpoint: Checkpoint,
    task: PoolingTask,
    pooling: PoolingType | None,
    token_named: Callable[[str], int | None],
    templates: str,
) -> PoolingModel:
    """Build a model. `pooling` overrules its own, and `templates` are its chat templates."""
    name, settings, head = checkpoint.name, read_settings(checkpoint), list[Dense]()
    network: Encoder | HeadlessDecoder
    usual: PoolingType
    if architecture_of(checkpoint) in ENCODERS:
        network, tensors = build_encoder(checkpoint)
        width, usual = network.hidden_size, "mean"
        if task == "rerank":
            head, usual = find_classifier(checkpoint, width), "cls"
    else:
        network, tensors = build_decoder(checkpoint)
        width, usual = network.config.hidden_size, "last"
        if task == "rerank":
            _require_qwen3_reranker(checkpoint, templates)
            head = [find_yes_or_no(checkpoint, tensors[network.output.name], token_named)]
    if task == "embed":
        usual = settings.pooling or usual
        for folder in settings.dense:
            head.append(read_dense(folder, head[-1].outputs if head else width))
    elif pooling not in (None, usual):
        raise ConfigError(f"{name} reranks, so its pooling must stay {usual}")
    elif (labels := head[-1].outputs) != 1:
        raise ModelError(f"{name} is a classifier of {labels} labels; a reranker has one")
    return PoolingModel(
        task=task,
        network=network,
        tensors=tensors,
        pooling=pooling or usual,
        head=head,
        dimensions=head[-1].outputs if head else width,
        settings=settings,
    )


def require_known_architecture(checkpoint: Checkpoint) -> None:
    decoders = {*FAMILIES, *(family.gguf_architecture for family in FAMILIES.values())}
    if (architecture := architecture_of(checkpoint)) not in {*ENCODERS, *decoders}:
        raise ModelError(
            f"{checkpoint.name} has the architecture {reprlib.repr(architecture)}; supported for "
            f"embedding and reranking are {', '.join(ENCODERS)}, and decoders such as qwen3"
        )


def _require_qwen3_reranker(checkpoint: Checkpoint, templates: str) -> None:
    """Refuse a reranker that was trained on another question, since ours would get wrong scores."""
    is_plain = stated_task(checkpoint) == "generate"
    asks_ours = is_plain or is_named_qwen3_reranker(checkpoint) or QWEN3_QUESTION in templates
    if architecture_of(checkpoint) != "qwen3" or not asks_ours:
        raise ModelError(
            f"{checkpoint.name} cannot rerank: of decoders, only Qwen3-Reranker is supported"
        )
