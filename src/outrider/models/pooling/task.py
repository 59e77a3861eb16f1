"""Tells from a checkpoint's headers whether it generates, embeds or reranks."""

import re
from pathlib import PurePath
from typing import Literal

from gguf import PoolingType

from outrider.api.config import Task
from outrider.api.errors import ModelError
from outrider.models.pooling.settings import gguf_pooling, read_modules
from outrider.models.registry import ENCODERS, cannot_generate
from outrider.weights.checkpoint import Checkpoint

PoolingTask = Literal["embed", "rerank"]
ModelTask = Literal["generate", PoolingTask]

# Nothing but its name tells Qwen3-Reranker's first files from a chat model's.
_QWEN3_RERANKER = re.compile(r"qwen3[-_ ]?reranker", re.IGNORECASE)


def architecture_of(checkpoint: Checkpoint) -> str:
    stated = checkpoint.gguf_metadata.get("general.architecture")
    return str(stated or checkpoint.config.get("model_type"))


def is_named_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    names = PurePath(checkpoint.name).name, checkpoint.gguf_metadata.get("general.name")
    return any(_QWEN3_RERANKER.search(str(name)) for name in names)


def stated_task(checkpoint: Checkpoint) -> ModelTask:
    kinds = [module.kind for module in read_modules(checkpoint)]
    if "Pooling" in kinds:
        return "embed"
    classifies = "ForSequenceClassification" in str(checkpoint.config.get("architectures"))
    classifies |= any(name in checkpoint.tensors for name in ("cls.weight", "cls.output.weight"))
    pooling = gguf_pooling(checkpoint)
    is_marked = "LogitScore" in kinds or pooling == PoolingType.RANK
    if classifies or is_marked or is_named_qwen3_reranker(checkpoint):
        return "rerank"
    return "embed" if kinds or pooling or architecture_of(checkpoint) in ENCODERS else "generate"


def chosen_task(checkpoint: Checkpoint, asked: Task | None) -> ModelTask:
    if asked and asked != "pooling":
        return asked
    stated = stated_task(checkpoint)
    return "embed" if asked and stated == "generate" else stated


def require_generative(checkpoint: Checkpoint, asked: Task | None) -> None:
    if chosen_task(checkpoint, asked) != "generate":
        raise ModelError(cannot_generate(checkpoint.name))
