"""Finds a model or a draft head, and works out how it would run here without reading weights."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from outrider.api.config import Config, LoraAdapter
from outrider.api.errors import ConfigError, ModelError
from outrider.backends.interface import ModelPlan, Platform
from outrider.backends.selection import choose_platform
from outrider.loading.ollama_settings import with_ollama_settings
from outrider.models.adapters import Adapter, fit_adapter
from outrider.models.heads.fit import HeadTarget
from outrider.models.heads.kinds import HeadKind, kind_of, target_named_by
from outrider.models.heads.model import HeadModel
from outrider.models.heads.registry import build_head, check_config
from outrider.models.pooling.task import require_generative
from outrider.models.registry import Model, build_model, parse_config
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.vocabulary import vocabulary_difference
from outrider.weights.adapters.locate import is_downloaded_adapter, open_adapter
from outrider.weights.adapters.stored import StoredAdapter
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.layout import AdapterError
from outrider.weights.locate import download, open_checkpoint
from outrider.weights.quantization import FLOAT_TYPES, Use

logger = logging.getLogger(__name__)

# These values of `--draft` are not the names of checkpoints.
AUTO, NONE, MTP = "auto", "none", "mtp"
_DRAFT_KINDS = {
    None: "model",
    "EAGLE-3": "eagle3",
    "DFlash": "dflash",
    "DFlash2": "dflash",
    "DSpark": "dflash",
    "MTP": "mtp",
    "Gemma 4 assistant": "mtp",
    "self-taught": "self-taught",
}


@dataclass(frozen=True)
class ResolvedModel:
    """Describes a target or a draft model, whose weights may still be on the hub."""

    name: str
    model: Model
    plan: ModelPlan
    tokenizer: Tokenizer
    platform: Platform
    adapters: tuple[Adapter, ...] = ()

    @property
    def weight_bytes(self) -> int:
        return self.plan.weights.size

    @property
    def is_on_gpu(self) -> bool:
        return self.platform.device_memory() is not None

    @property
    def vocab_size(self) -> int:
        return min(self.model.decoder.vocab_size, len(self.tokenizer.pieces))

    def fitted(self, adapter: StoredAdapter) -> Adapter:
        return fit_adapter(adapter, self.plan.checkpoint, self.model.decoder)

    def with_weights(self, adapter: Adapter) -> Adapter:
        return self.fitted(fetch()) if (fetch := adapter.stored.fetch) else adapter

    def downloaded(self) -> "ResolvedModel":
        adapters = tuple(map(self.with_weights, self.adapters))
        if not self.plan.checkpoint.missing_bytes:
            return replace(self, adapters=adapters)
        model, plan = _planned(download(self.plan.checkpoint), self.platform, self.plan.weights.use)
        return replace(self, model=model, plan=plan, adapters=adapters)


@dataclass(frozen=True)
class ResolvedHead:
    """Describes a draft head. Its name is `MTP` if it is a layer in its target's own files."""

    name: str
    model: HeadModel
    plan: ModelPlan
    target: ResolvedModel

    @property
    def weight_bytes(self) -> int:
        return self.plan.weights.size + self.model.readout.size

    def downloaded(self) -> "ResolvedHead":
        if not self.plan.checkpoint.missing_bytes:
            return self
        checkpoint = download(self.plan.checkpoint)
        return _resolve_head(self.name, checkpoint, self.model.kind, self.target)


ResolvedDraft = ResolvedModel | ResolvedHead


def names_a_draft(config: Config) -> bool:
    return bool(config.draft) and config.draft not in (AUTO, NONE)


def resolve_target(config: Config) -> tuple[ResolvedModel, Config]:
    """Resolve `config.model` and its adapters.

    If that is a head or an adapter, the model that it names is the target. The config that is
    returned then has the head as its draft, or the adapter as its last.
    """
    opened, platform = _open_model_or_adapter(config.model), choose_platform(config)
    if isinstance(opened, StoredAdapter):
        target = _base_of(opened, platform)
        if (own := LoraAdapter(config.model, scale=1.0)) not in config.adapters:
            config = replace(config, adapters=[*config.adapters, own])
    elif kind := kind_of(checkpoint := opened):
        what = f"{config.model} is a draft head ({kind})"
        advice = "give the model that it was made for, and the head as --draft"
        if not (name := target_named_by(checkpoint)):
            raise ModelError(f"{what}; {advice}")
        if names_a_draft(config):
            raise ConfigError(f"{what}, so there is no place for --draft {config.draft}")
        try:
            target = _resolve_model(open_checkpoint(name, parse_config), platform, "target")
        except ModelError as error:
            raise ModelError(f"{what} whose target cannot be used: {error}; or {advice}") from None
        config = replace(config, draft=NONE if config.draft == NONE else config.model)
    else:
        require_generative(checkpoint, config.task)
        target = _resolve_model(checkpoint, platform, "target")
        config = with_ollama_settings(config, checkpoint)
    _warn_of_types(target.plan, config)
    adapters = tuple(target.fitted(open_adapter(each.path)) for each in config.adapters)
    return replace(target, adapters=adapters), config


def _open_model_or_adapter(name: str) -> Checkpoint | StoredAdapter:
    if not is_downloaded_adapter(name):
        with suppress(AdapterError):
            return open_checkpoint(name, check_config)
    return open_adapter(name)


def _base_of(adapter: StoredAdapter, platform: Platform) -> ResolvedModel:
    """Resolve the model that an adapter names. A tokenizer that was saved with the adapter wins."""
    what = f"{adapter.name} is a LoRA adapter"
    advice = "give its base model, and the adapter as --lora"
    if not (name := adapter.base_model):
        raise ModelError(f"{what} that names no base model; {advice}")
    try:
        base = _resolve_model(open_checkpoint(name, parse_config), platform, "target")
    except ModelError as error:
        raise ModelError(f"{what} whose base cannot be used: {error}; or {advice}") from None
    if not (adapter.folder / "tokenizer.json").is_file():
        return base
    tokenizer = load_folder_tokenizer(adapter.folder)
    tokenizer.end_tokens = tokenizer.end_tokens | base.tokenizer.end_tokens
    return replace(base, tokenizer=tokenizer)


def resolve_draft(name: str, config: Config, target: ResolvedModel) -> ResolvedDraft:
    """Resolve a draft model, or a head, which is refused unless it matches the target."""
    if name == MTP:
        return _resolve_head(MTP, target.plan.checkpoint, "MTP", target)
    checkpoint = open_checkpoint(name, check_config, drafting=True)
    kind = kind_of(checkpoint)
    if config.draft_kind not in (None, found := _DRAFT_KINDS[kind]):
        raise ConfigError(
            f"the draft kind is {config.draft_kind}, but {name} is of the kind {found}; "
            "leave out --draft-kind or the method, since the kind is read from the files"
        )
    if kind:
        head = _resolve_head(checkpoint.name, checkpoint, kind, target)
        in_gguf = "tokenizer.ggml.tokens" in checkpoint.gguf_metadata
        in_folder = (checkpoint.path / "tokenizer.json").is_file()
        own = _tokenizer_of(checkpoint) if in_gguf or in_folder else None
        if own and (difference := vocabulary_difference(target.tokenizer, own)):
            raise ModelError(f"the head {name} does not fit {target.name}: {difference}")
        return head
    # A model that drafts for itself keeps the target's types, and so shares its weights.
    is_the_target = checkpoint.path.resolve() == target.plan.checkpoint.path.resolve()
    return _resolve_model(checkpoint, target.platform, "target" if is_the_target else "draft")


def _resolve_head(
    name: str, checkpoint: Checkpoint, kind: HeadKind, target: ResolvedModel
) -> ResolvedHead:
    model = build_head(
        checkpoint, kind, HeadTarget(target.name, target.model.decoder, target.vocab_size)
    )
    plan = target.platform.plan(model.head, checkpoint, model.tensors, "head")
    return ResolvedHead(name, model, plan, target)


def _resolve_model(checkpoint: Checkpoint, platform: Platform, use: Use) -> ResolvedModel:
    model, plan = _planned(checkpoint, platform, use)
    name, tokenizer = checkpoint.name, _tokenizer_of(checkpoint)
    if (tokens := len(tokenizer.pieces)) > (rows := model.decoder.vocab_size):
        logger.warning("%s has %d tokens in its tokenizer, but %d embeddings", name, tokens, rows)
    return ResolvedModel(name, model, plan, tokenizer, platform)


def _planned(checkpoint: Checkpoint, platform: Platform, use: Use) -> tuple[Model, ModelPlan]:
    model = build_model(checkpoint)
    return model, platform.plan(model.decoder, checkpoint, model.tensors, use)


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.is_gguf:
        return load_gguf_tokenizer(checkpoint.name, checkpoint.gguf_metadata)
    return load_folder_tokenizer(checkpoint.path)


def _warn_of_types(plan: ModelPlan, config: Config) -> None:
    """Warn if the weights will not run in the type that the user expects."""
    name, weights = plan.checkpoint.name, plan.weights
    changes = weights.conversions()
    unheeded = config.quantization not in (None, "none", weights.type_names.partition("+")[0])
    if unheeded and any(stored not in FLOAT_TYPES for stored, _ in changes):
        logger.warning("%s is already quantized, and runs as %s", name, weights.type_names)
