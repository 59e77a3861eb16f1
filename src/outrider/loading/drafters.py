"""Which drafters a config asks for."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from outrider.api.config import Config
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.api.errors import ConfigError
from outrider.speculation.drafters.custom.drafter import CustomDrafter
from outrider.speculation.drafters.forced import ForcedDrafter
from outrider.speculation.drafters.interface import Proposer
from outrider.speculation.drafters.lookup import LookupDrafter, PredictionDrafter
from outrider.text.tokenizer import Tokenizer

_DEFAULT_DRAFT_TOKENS = {"auto": 15, "fixed": 4}


def max_draft_tokens(config: Config, usual: int | None = None) -> int:
    """A fixed length is by default what is `usual` for the head."""
    if config.speculation == "off":
        return 0
    if config.max_draft_tokens is not None:
        return config.max_draft_tokens
    if usual and config.speculation == "fixed":
        return min(usual, MAX_DRAFT_TOKENS)
    return _DEFAULT_DRAFT_TOKENS[config.speculation]


def free_drafters(config: Config, tokenizer: Tokenizer) -> list[Proposer]:
    """The first to guess a token gets the credit for it, so lookup goes last."""
    drafters: list[Proposer] = [ForcedDrafter(), PredictionDrafter()]
    if config.lookup:
        encode = partial(tokenizer.encode, add_special_tokens=False)
        drafters.append(LookupDrafter(tokenizer.pieces, encode, config.reply_memory))
    return drafters


def users_drafters(
    objects: Sequence[object], tokenizer: Tokenizer, vocab_size: int, cleanup: ExitStack
) -> list[Proposer]:
    drafters: list[Proposer] = []
    for each in objects:
        drafters.append(drafter := CustomDrafter(each, tokenizer, vocab_size))
        cleanup.callback(drafter.close)
    return drafters


def require_distinct_names(names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ConfigError(f"two drafters are called {name!r}; give one another `name`")
