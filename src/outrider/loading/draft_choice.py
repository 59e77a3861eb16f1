"""Chooses the draft: the one that is named, or else the best known one that can be had."""

import contextlib
import logging
import shlex
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import is_offline_mode

from outrider.api.config import Config
from outrider.api.errors import ConfigError, OutriderError
from outrider.loading.head_store import find_head, is_immature
from outrider.loading.known_drafts import known_draft_for
from outrider.loading.memory import MemoryPlan
from outrider.loading.published_heads import published_heads_for
from outrider.loading.resolve import (
    AUTO,
    MTP,
    NONE,
    ResolvedDraft,
    ResolvedHead,
    ResolvedModel,
    resolve_draft,
)
from outrider.models.heads.mtp_layers import has_mtp
from outrider.system.disk_cache import cache_folder
from outrider.weights.locate import is_on_disk

logger = logging.getLogger(__name__)

OWN_MTP_LAYER = "the model's own MTP layer"
_SELF_TAUGHT = "self-taught"
# It is openly licensed and not gated. It pays beside a model with this many active weights.
GENERAL_DRAFT, _LEAST_WEIGHTS_FOR_GENERAL = "HuggingFaceTB/SmolLM2-135M-Instruct", 1_500_000_000
# A draft that nobody asked for must leave the context this many tokens, or this share of its own.
_CONTEXT_TO_KEEP, _SHARE_TO_KEEP = 32768, 0.9
# So that a gated draft, or a hub that does not answer, does not hold up every start.
_SECONDS_BETWEEN_TRIES = 86400


class DraftChoice(NamedTuple):
    """The draft, if any, and what to say of it at start-up."""

    draft: ResolvedDraft | None
    note: str | None = None


class Candidate(NamedTuple):
    name: str
    description: str


def choose_draft(
    config: Config,
    target: ResolvedModel,
    fit: Callable[[ResolvedDraft | None], MemoryPlan],
    failed: Collection[str] = (),
) -> DraftChoice:
    """Choose the draft. `fit` plans the memory with one, or raises an error if that is short."""
    name, kind = config.draft, config.draft_kind
    if name == NONE:
        return DraftChoice(None)
    if kind == "mtp" and name in (None, AUTO, config.model):
        return DraftChoice(resolve_draft(MTP, config, target), OWN_MTP_LAYER)
    if kind and not name:
        raise ConfigError(f"the draft kind is {kind}, but no draft is named; give one with --draft")
    if name and name != AUTO:
        draft = resolve_draft(name, config, target)
        if isinstance(draft, ResolvedHead):
            return DraftChoice(draft, f"{draft.model.kind} head for {target.name}")
        return DraftChoice(draft)
    return _best_known(config, target, fit, failed)


def candidates_for(target: ResolvedModel, trained_first: bool = False) -> list[Candidate]:
    """List the known drafts, the best first. A user who has trained a head expects to get it."""
    checkpoint, folder = target.plan.checkpoint, find_head(target)
    trained = [Candidate(str(folder), f"the self-taught head in {folder}")] if folder else []
    found = [Candidate(MTP, OWN_MTP_LAYER)] if has_mtp(checkpoint) else []
    for name in published_heads_for(checkpoint, target.is_on_gpu):
        found.append(Candidate(name, f"{name}, a head for this model"))
    if sibling := known_draft_for(target.model, checkpoint):
        found.append(Candidate(sibling, f"{sibling}, a small model of the same series"))
    general = []
    is_large = target.plan.weights.one_row.products >= _LEAST_WEIGHTS_FOR_GENERAL
    if is_large and sibling != GENERAL_DRAFT:
        general.append(Candidate(GENERAL_DRAFT, f"{GENERAL_DRAFT}, a general small model"))
    if folder and is_immature(folder):
        return found + general + trained
    return (trained + found if trained_first else found + trained) + general


def give_up_on(name: str, error: OutriderError) -> None:
    """Warn that a draft which was not named is left out, and note that if the hub is the cause."""
    shown = OWN_MTP_LAYER if name == MTP else name
    logger.warning("Continuing without %s as the draft: %s", shown, error)
    is_our_own_doing = isinstance(error, ConfigError) or is_offline_mode()
    if not (is_our_own_doing or name == MTP or is_on_disk(name)):
        with contextlib.suppress(OSError, RuntimeError):
            _failure_note(name).parent.mkdir(parents=True, exist_ok=True)
            _failure_note(name).touch()


def _best_known(
    config: Config,
    target: ResolvedModel,
    fit: Callable[[ResolvedDraft | None], MemoryPlan],
    failed: Collection[str],
) -> DraftChoice:
    is_asked_for, offer = config.draft == AUTO, ""
    try:
        alone = fit(None).context
    except ConfigError:  # No draft is to blame, and the caller's own plan reports the cause.
        return DraftChoice(None)
    for name, description in candidates_for(target, trained_first=not is_asked_for):
        if name in failed:
            continue
        may_download = target.plan.checkpoint.is_from_the_hub and not _failed_lately(name)
        if not (is_asked_for or may_download or name == MTP or is_on_disk(name)):
            offer = offer or f"; --draft auto would download {name}"
            continue
        try:
            context = fit(draft := resolve_draft(name, config, target)).context
            is_cramped = context < min(_SHARE_TO_KEEP * alone, _CONTEXT_TO_KEEP)
            if is_cramped and not is_asked_for and name != MTP:
                raise ConfigError(f"it would leave memory for a context of only {context:,} tokens")
        except OutriderError as error:
            give_up_on(name, error)
            continue
        if isinstance(draft, ResolvedHead) and draft.model.kind == _SELF_TAUGHT:
            draft = replace(draft, name=_SELF_TAUGHT)  # Clients see the name, and it was a path.
        return DraftChoice(draft, f"{description}, which --draft none turns off{offer}")
    advice = f"; for more speed, run: outrider train {shlex.quote(target.name)}"
    return DraftChoice(None, f"none{'' if find_head(target) else advice}{offer}")


def _failed_lately(name: str) -> bool:
    try:
        return time.time() - _failure_note(name).stat().st_mtime < _SECONDS_BETWEEN_TRIES
    except (OSError, RuntimeError):
        return False


def _failure_note(name: str) -> Path:
    return cache_folder() / "unavailable" / quote(name, safe="")
