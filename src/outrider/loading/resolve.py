"""A checkpoint as a model or as a head, planned for this machine without reading its weights."""

import logging
from dataclasses import dataclass, replace

from outrider.api.config import Config
from outrider.backends.interface import ModelPlan, Platform
from outrider.models.heads.fit import Host
from outrider.models.heads.kinds import Kind
from outrider.models.heads.model import HeadModel
from outrider.models.heads.registry import build_head
from outrider.models.registry import Model, build_model
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.vocabulary import require_same_vocabulary
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import download
from outrider.weights.quantization import FLOAT_TYPES, Use

logger = logging.getLogger(__name__)

BUILT_IN_NAME = "mtp"


@dataclass(frozen=True)
class Opened:
    """Its weights may still be on the hub."""

    model: Model
    plan: ModelPlan
    tokenizer: Tokenizer
    platform: Platform

    @property
    def checkpoint(self) -> Checkpoint:
        return self.plan.checkpoint

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def weight_bytes(self) -> int:
        return self.plan.weights.size

    @property
    def is_on_gpu(self) -> bool:
        return self.platform.device_memory() is not None

    @property
    def vocab_size(self) -> int:
        return min(self.model.decoder.vocab_size, len(self.tokenizer.pieces))

    def downloaded(self) -> "Opened":
        if not self.checkpoint.missing_bytes:
            return self
        checkpoint, use = download(self.checkpoint), self.plan.weights.use
        model, plan = _planned(checkpoint, self.platform, use)
        return replace(self, model=model, plan=plan)


@dataclass(frozen=True)
class OpenedHead:
    """It is `built_in` if it lies in its target's own files."""

    model: HeadModel
    plan: ModelPlan
    host: Host
    platform: Platform
    built_in: bool

    @property
    def checkpoint(self) -> Checkpoint:
        return self.plan.checkpoint

    @property
    def name(self) -> str:
        return BUILT_IN_NAME if self.built_in else self.checkpoint.name

    @property
    def weight_bytes(self) -> int:
        return self.plan.weights.size + self.model.readout.size

    def downloaded(self) -> "OpenedHead":
        if not self.checkpoint.missing_bytes:
            return self
        checkpoint = download(self.checkpoint)
        model, plan = _planned_head(checkpoint, self.model.kind, self.platform, self.host)
        return replace(self, model=model, plan=plan)


def open_model(
    checkpoint: Checkpoint, config: Config, platform: Platform, target: Opened | None = None
) -> Opened:
    """With a `target`, as its draft."""
    # A model that drafts for itself keeps its types, and so shares its weights.
    drafting = target is not None and checkpoint.path.resolve() != target.checkpoint.path.resolve()
    model, plan = _planned(checkpoint, platform, "draft" if drafting else "target")
    name, tokenizer = checkpoint.name, _tokenizer_of(checkpoint)
    if (tokens := len(tokenizer.pieces)) > (rows := model.decoder.vocab_size):
        logger.warning("%s has %d tokens in its tokenizer, but %d embeddings", name, tokens, rows)
    if target is None:
        _warn_of_types(plan, config)
    return Opened(model, plan, tokenizer, platform)


def open_head(checkpoint: Checkpoint, kind: Kind, target: Opened) -> OpenedHead:
    host = Host(target.name, target.model.decoder, target.vocab_size)
    model, plan = _planned_head(checkpoint, kind, target.platform, host)
    if checkpoint is not target.checkpoint and _has_a_tokenizer(checkpoint):
        require_same_vocabulary(target.tokenizer, _tokenizer_of(checkpoint), checkpoint.name)
    return OpenedHead(model, plan, host, target.platform, built_in=checkpoint is target.checkpoint)


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.is_gguf:
        return load_gguf_tokenizer(checkpoint.name, checkpoint.gguf_metadata)
    return load_folder_tokenizer(checkpoint.path)


def _has_a_tokenizer(checkpoint: Checkpoint) -> bool:
    in_gguf = "tokenizer.ggml.tokens" in checkpoint.gguf_metadata
    return in_gguf or (checkpoint.path / "tokenizer.json").is_file()


def _planned(checkpoint: Checkpoint, platform: Platform, use: Use) -> tuple[Model, ModelPlan]:
    model = build_model(checkpoint)
    return model, platform.plan(model.decoder, checkpoint, model.tensors, use)


def _planned_head(
    checkpoint: Checkpoint, kind: Kind, platform: Platform, host: Host
) -> tuple[HeadModel, ModelPlan]:
    model = build_head(checkpoint, kind, host)
    return model, platform.plan(model.head, checkpoint, model.tensors, "head")


def _warn_of_types(plan: ModelPlan, config: Config) -> None:
    name, weights = plan.checkpoint.name, plan.weights
    changes = weights.conversions()
    if foreign := sorted((a.name, b.name) for a, b in changes if a not in weights.native_types):
        logger.warning(
            "%s has weight types that this back end has no kernels for, so it is converted: %s",
            name,
            ", ".join(f"{stored} to {running}" for stored, running in foreign),
        )
    unheeded = config.quantization not in (None, "none", weights.type_names.partition("+")[0])
    if unheeded and any(stored not in FLOAT_TYPES for stored, _ in changes):
        logger.warning("%s is already quantized, and runs as %s", name, weights.type_names)
