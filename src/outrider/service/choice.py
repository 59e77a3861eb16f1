"""Opens a config's models and checks that they can run here, before any large download."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from outrider.backends.cpu.backend import ModelPlan, plan_model
from outrider.core.batch import PAGE_TOKENS
from outrider.core.config import Config
from outrider.core.errors import OutriderError
from outrider.core.machine import available_memory
from outrider.jit import instruction_sets
from outrider.models.registry import Model, build_model, parse_config
from outrider.service.drafters import max_draft_tokens
from outrider.service.memory import MemoryPlan, plan_memory
from outrider.service.siblings import sibling_of
from outrider.speculation.drafters import lookup
from outrider.text.loading.folder_tokenizer import load_folder_tokenizer
from outrider.text.loading.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.tokenizer import Tokenizer
from outrider.text.vocabulary import require_same_vocabulary
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import download, open_checkpoint
from outrider.weights.quantization import FLOAT_TYPES, NATIVE_TYPES

logger = logging.getLogger(__name__)

AUTO = "auto"
# A token in a Python list, and in lookup's indexes.
_PYTHON_BYTES_PER_TOKEN = 40 + lookup.BYTES_PER_TOKEN


@dataclass(frozen=True)
class Opened:
    """Its weights have not been read, and may still be on the hub."""

    model: Model
    plan: ModelPlan
    tokenizer: Tokenizer

    @property
    def checkpoint(self) -> Checkpoint:
        return self.plan.checkpoint

    @property
    def vocab_size(self) -> int:
        return min(self.model.decoder.vocab_size, len(self.tokenizer.pieces))


@dataclass(frozen=True)
class Choice:
    target: Opened
    draft: Opened | None
    draft_note: str | None
    memory: MemoryPlan


def choose_models(config: Config) -> Choice:
    target, draft, note = open_model(config.model, config), None, None
    if max_draft_tokens(config):
        draft, note = choose_draft(config, target)
    elif config.draft not in (None, AUTO) or config.drafters:
        logger.warning("Speculation is off, so no draft or drafter is loaded")
    return Choice(target, draft, note, fit(config, [m for m in (target, draft) if m]))


def choose_draft(config: Config, target: Opened) -> tuple[Opened | None, str | None]:
    """The draft, and what to tell the user about that choice."""
    if config.draft and config.draft != AUTO:
        return _open_draft(config.draft, config, target), None
    sibling = sibling_of(target.model, target.checkpoint)
    if not config.draft:
        return None, sibling and f"none; --draft auto would add {sibling}, which is likely to pay"
    if sibling is None:
        return None, "none, since --draft auto knows no small sibling of this model"
    try:
        draft = _open_draft(sibling, config, target)
        fit(config, [target, draft])
    except OutriderError as error:
        return None, _do_without(sibling, error)
    return draft, f"{sibling}, picked by --draft auto"


def download_models(choice: Choice, config: Config) -> Choice:
    choice = replace(choice, target=_downloaded(choice.target, config))
    if not choice.draft:
        return choice
    try:
        return replace(choice, draft=_downloaded(choice.draft, config))
    except OutriderError as error:
        if config.draft != AUTO:
            raise
        return replace(
            choice, draft=None, draft_note=_do_without(choice.draft.checkpoint.name, error)
        )


def open_model(name: str, config: Config, target: Opened | None = None) -> Opened:
    """With a `target`, as its draft."""
    checkpoint = open_checkpoint(name, parse_config)
    # A model that drafts for itself keeps its types, and so shares its weights.
    drafting = target is not None and checkpoint.path.resolve() != target.checkpoint.path.resolve()
    model, plan = _planned(checkpoint, config, drafting)
    if checkpoint.gguf_metadata:
        tokenizer = load_gguf_tokenizer(name, checkpoint.gguf_metadata)
    else:
        tokenizer = load_folder_tokenizer(checkpoint.path)
    if (tokens := len(tokenizer.pieces)) > (rows := model.decoder.vocab_size):
        logger.warning("%s has %d tokens but embeds only the first %d", name, tokens, rows)
    if target is None:
        _warn_of_types(plan, config)
        rope = model.decoder.spec.rope
        if rope and rope.short_context and not config.max_model_len:
            logger.warning(
                "%s runs with its long RoPE factors; --max-model-len %d would use the short ones, "
                "which suit short texts better",
                name,
                rope.short_context,
            )
    return Opened(model, plan, tokenizer)


def fit(config: Config, models: Sequence[Opened]) -> MemoryPlan:
    """The target comes first."""
    return plan_memory(
        config,
        available=available_memory(),
        weight_bytes=sum(each.plan.weights.size for each in models),
        page_bytes=page_bytes_of(models),
        model_context=models[0].model.decoder.max_positions,
    )


def page_bytes_of(models: Sequence[Opened]) -> int:
    return sum(each.plan.page_bytes for each in models) + PAGE_TOKENS * _PYTHON_BYTES_PER_TOKEN


def _open_draft(name: str, config: Config, target: Opened) -> Opened:
    draft = open_model(name, config, target)
    require_same_vocabulary(target.tokenizer, draft.tokenizer, name)
    return draft


def _do_without(sibling: str, error: OutriderError) -> str:
    logger.warning("Going on without the draft %s: %s", sibling, error)
    return f"none, since {sibling} cannot be used"


def _planned(checkpoint: Checkpoint, config: Config, drafting: bool) -> tuple[Model, ModelPlan]:
    isa = instruction_sets.choose(config.instruction_set)
    model = build_model(checkpoint, config.max_model_len)
    return model, plan_model(
        isa, model.decoder, checkpoint, model.tensors, config.quantization, drafting
    )


def _downloaded(opened: Opened, config: Config) -> Opened:
    if not opened.checkpoint.missing_bytes:
        return opened
    model, plan = _planned(download(opened.checkpoint), config, opened.plan.weights.drafting)
    return replace(opened, model=model, plan=plan)


def _warn_of_types(plan: ModelPlan, config: Config) -> None:
    name, weights = plan.checkpoint.name, plan.weights
    changes = {
        (weights.tensor_of(matrix).type, part.format.type)
        for part in weights.packed
        for matrix in part.matrices
    }
    if foreign := sorted((a.name, b.name) for a, b in changes if a not in NATIVE_TYPES):
        logger.warning(
            "%s has types without kernels of their own, so it is converted: %s",
            name,
            ", ".join(f"{stored} to {running}" for stored, running in foreign),
        )
    unheeded = config.quantization not in (None, "none", weights.type_names.partition("+")[0])
    if unheeded and any(stored not in FLOAT_TYPES for stored, _ in changes):
        logger.warning("%s is already quantized, and runs as %s", name, weights.type_names)
