"""Chooses a config's models and checks that they can run here, before any large download."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import ConfigError, ModelError, OutriderError
from outrider.backends.interface import Platform
from outrider.backends.selection import choose_platform
from outrider.loading.drafters import max_draft_tokens
from outrider.loading.known_drafts import sibling_of
from outrider.loading.memory import Footprint, MemoryPlan, plan_memory, trail_of
from outrider.loading.resolve import BUILT_IN_NAME, Opened, OpenedHead, open_head, open_model
from outrider.models.heads.kinds import kind_of, target_named_by
from outrider.models.heads.mtp_layers import has_mtp
from outrider.models.heads.registry import check_config
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.models.registry import parse_config
from outrider.speculation.drafters import lookup
from outrider.system.machine import available_memory
from outrider.text.vocabulary import require_same_vocabulary
from outrider.weights.locate import open_checkpoint

logger = logging.getLogger(__name__)

AUTO, NONE = "auto", "none"
BUILT_IN = "the model's own MTP layer"
# A token in a Python list, and in lookup's indexes.
_PYTHON_BYTES_PER_TOKEN = 40 + lookup.BYTES_PER_TOKEN

_DRAFT_KINDS = {
    None: "model",
    "EAGLE-3": "eagle3",
    "DFlash": "dflash",
    "DFlash2": "dflash",
    "MTP": "mtp",
    "Gemma 4 assistant": "mtp",
}

OpenedDraft = Opened | OpenedHead


@dataclass(frozen=True)
class LoadPlan:
    """A draft that nobody has named is `optional`: if it fails, the target runs without it."""

    target: Opened
    draft: OpenedDraft | None
    draft_note: str | None
    optional: bool
    memory: MemoryPlan


def choose_models(config: Config, platform: Platform | None = None) -> LoadPlan:
    target, config = open_target(config, platform)
    draft, note = None, None
    if max_draft_tokens(config):
        draft, note = choose_draft(config, target)
    elif names_a_draft(config) or config.drafters:
        logger.warning("Speculation is off, so --draft and --drafter are ignored")
    memory = fit(config, target, draft)
    return LoadPlan(target, draft, note, not (names_a_draft(config) or config.draft_kind), memory)


def names_a_draft(config: Config) -> bool:
    return bool(config.draft) and config.draft not in (AUTO, NONE)


def open_target(config: Config, platform: Platform | None = None) -> tuple[Opened, Config]:
    """A head that names its target stands for both, and is the draft in the new config."""
    checkpoint = open_checkpoint(config.model, check_config)
    platform = platform or choose_platform(config)
    if not (kind := kind_of(checkpoint)):
        return open_model(checkpoint, config, platform), config
    what = f"{config.model} is a draft head ({kind})"
    advice = "give the model that it was made for, and the head as --draft"
    if not (name := target_named_by(checkpoint)):
        raise ModelError(f"{what}; {advice}")
    if names_a_draft(config):
        raise ConfigError(f"{what}, so there is no place for --draft {config.draft}")
    try:
        target = open_model(open_checkpoint(name, parse_config), config, platform)
    except ModelError as error:
        raise ModelError(f"{what} whose target cannot be used: {error}; or {advice}") from None
    return target, replace(config, draft=NONE if config.draft == NONE else config.model)


def choose_draft(config: Config, target: Opened) -> tuple[OpenedDraft | None, str | None]:
    """The draft, and what to tell the user about that choice."""
    if config.draft == NONE:
        return None, None
    if config.draft_kind == "mtp" and config.draft in (None, AUTO, config.model):
        return open_draft(BUILT_IN_NAME, config, target), BUILT_IN
    if config.draft_kind and not config.draft:
        raise ConfigError(
            f"the draft kind is {config.draft_kind}, but no draft is named; give one with --draft"
        )
    if config.draft and config.draft != AUTO:
        draft = _open_matching(config.draft, config, target)
        if isinstance(draft, OpenedHead):
            return draft, f"{draft.model.kind} head for {target.name}"
        return draft, None
    if has_mtp(target.checkpoint):
        built_in = partial(open_head, target.checkpoint, "MTP", target)
        return _if_usable(config, target, BUILT_IN, built_in, "which --draft none turns off")
    sibling = sibling_of(target.model, target.checkpoint)
    if not config.draft:
        return None, sibling and f"none; for more speed, try --draft auto, which adds {sibling}"
    if sibling is None:
        return None, "none: --draft auto knows no draft model for this one"
    opening = partial(_open_matching, sibling, config, target)
    return _if_usable(config, target, sibling, opening, "picked by --draft auto")


def open_draft(name: str, config: Config, target: Opened) -> OpenedDraft:
    """A head is checked against the target, and a model is not yet."""
    if name == BUILT_IN_NAME:
        if not has_mtp(target.checkpoint):
            raise ConfigError(f"the draft kind is mtp, but {target.name} has no MTP layer")
        return open_head(target.checkpoint, "MTP", target)
    checkpoint = open_checkpoint(name, check_config, drafting=True)
    kind = kind_of(checkpoint)
    if config.draft_kind not in (None, found := _DRAFT_KINDS[kind]):
        raise ConfigError(
            f"the draft kind is {config.draft_kind}, but {name} is of the kind {found}; "
            "leave out --draft-kind or the method, since the kind is read from the files"
        )
    if kind:
        return open_head(checkpoint, kind, target)
    return open_model(checkpoint, config, target.platform, target)


def download_models(choice: LoadPlan) -> LoadPlan:
    choice = replace(choice, target=choice.target.downloaded())
    if not choice.draft:
        return choice
    try:
        return replace(choice, draft=choice.draft.downloaded())
    except OutriderError as error:
        if not choice.optional:
            raise
        return replace(choice, draft=None, draft_note=_do_without(choice.draft.name, error))


def fit(config: Config, target: Opened, draft: OpenedDraft | None, tenants: int = 1) -> MemoryPlan:
    """The `tenants` of a machine map the same weights, and divide the rest of its memory."""
    footprint = footprint_of(config, target, draft)
    return plan_memory(
        config,
        footprint,
        available=(memory_for(target) + (tenants - 1) * footprint.weight_bytes) // tenants,
        model_context=target.model.decoder.max_positions,
        gpu=target.plan.runs_on if target.is_on_gpu else None,
    )


def memory_for(target: Opened) -> int:
    on_device = target.platform.device_memory()
    return available_memory() if on_device is None else on_device


def footprint_of(config: Config, target: Opened, draft: OpenedDraft | None) -> Footprint:
    models = [model for model in (target, draft) if model]
    page = sum(model.plan.state_bytes.page for model in models)
    page += PAGE_TOKENS * _PYTHON_BYTES_PER_TOKEN
    hybrid_states = [trail_of(target.plan, config.max_step_rows)]
    if isinstance(draft, Opened):
        hybrid_states.append(trail_of(draft.plan, DRAFT_PASS_ROWS))
    return Footprint(
        sum(model.weight_bytes for model in models), page, list(filter(None, hybrid_states))
    )


def _open_matching(name: str, config: Config, target: Opened) -> OpenedDraft:
    draft = open_draft(name, config, target)
    if isinstance(draft, Opened):
        require_same_vocabulary(target.tokenizer, draft.tokenizer, name)
    return draft


def _if_usable(
    config: Config, target: Opened, name: str, opening: Callable[[], OpenedDraft], remark: str
) -> tuple[OpenedDraft | None, str]:
    try:
        fit(config, target, draft := opening())
    except OutriderError as error:
        return None, _do_without(name, error)
    return draft, f"{name}, {remark}"


def _do_without(name: str, error: OutriderError) -> str:
    logger.warning("Continuing without the draft %s: %s", name, error)
    return f"none: {name} cannot be used"
