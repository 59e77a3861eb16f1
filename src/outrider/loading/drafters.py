"""Builds the drafters that need no weights: n-gram lookup and its kin, and the user's own."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from outrider.api.config import Config
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.loading.resolve import ResolvedModel
from outrider.speculation.drafters.custom.drafter import CustomDrafter
from outrider.speculation.drafters.forced import ForcedDrafter
from outrider.speculation.drafters.interface import Proposer
from outrider.speculation.drafters.lookup import LookupDrafter, PredictionDrafter

_DEFAULT_DRAFT_TOKENS = {"auto": 15, "fixed": 4}


def max_draft_tokens(config: Config, usual: int | None = None) -> int:
    """Return the longest draft. With fixed speculation, a head's `usual` length is the default."""
    if config.speculation == "off":
        return 0
    if config.max_draft_tokens is not None:
        return config.max_draft_tokens
    if usual and config.speculation == "fixed":
        return min(usual, MAX_DRAFT_TOKENS)
    return _DEFAULT_DRAFT_TOKENS[config.speculation]


def build_drafters(
    config: Config, target: ResolvedModel, custom: Sequence[object], cleanup: ExitStack
) -> list[Proposer]:
    """List them in order: the first to propose a token gets the credit for it."""
    if not max_draft_tokens(config):
        return []
    tokenizer = target.tokenizer
    drafters: list[Proposer] = [ForcedDrafter(), PredictionDrafter()]
    if config.lookup:
        encode = partial(tokenizer.encode, add_special_tokens=False)
        drafters.append(LookupDrafter(tokenizer.pieces, encode, config.reply_memory))
    for each in custom:
        drafters.append(drafter := CustomDrafter(each, tokenizer, target.vocab_size))
        cleanup.callback(drafter.close)
    return drafters
