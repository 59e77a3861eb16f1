"""Builds the rows of the peers' tables: each flag is honoured, has no effect, or is refused.

One string holds all the spellings of one flag. For `without_effect` and `refused`, the string ends
in ` X` if the flag takes a value, as in a usage line.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.api.config import MAX_RUNNING_REQUESTS
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.cli.settings import own
from outrider.cli.settings.flag import Flag, NoEffect, Others, Outcome, Refusal, Translator
from outrider.cli.settings.kinds import ANYTHING, SWITCH, WHOLE, ValueKind, json_object, one_of

ALREADY_SO = "Outrider already works that way"
WHOLE_DEVICE = "the whole model runs on the GPU if there is one, or else on the CPU"
PLANNED = "draft lengths are tuned automatically, from measured speed"
SELF_TUNED = "Outrider sets this itself"
OWN_LOGS = "logs go to standard error; see --log-format and --log-requests"
TEXT_ONLY = "only text is supported, not images or audio"
AS_PUBLISHED = "a model's config cannot be overridden by flags; edit its files instead"
ONE_SPLIT = "a model is split only by --tensor-parallel-size, and --replicas runs copies of it"
LOSSY = "it would change the output, which is always that of plain decoding"
USE_A_PROXY = "use a reverse proxy for that"
# No message and no dry run shows the values of these.
_SECRETS = ("api-key", "$HF_TOKEN")


def honoured(
    spellings: str, kind: ValueKind, meaning: str, translate: Translator, secret: bool = False
) -> Flag:
    return Flag(tuple(spellings.split()), kind, meaning, translate, secret)


def same_as(name: str, spellings: str, remark: str = "") -> Flag:
    ours = own.FLAGS[name]
    return honoured(spellings, ours.kind, f"`--{name}`{remark}", ours.translate, ours.secret)


def sets(
    name: str, spellings: str, kind: ValueKind, convert: Callable[[Any], Any], remark: str = ""
) -> Flag:
    """Make a flag that sets `name`, a setting or a `$VARIABLE`, to its converted value."""
    meaning = f"Sets `{name[1:]}`" if name[0] == "$" else f"`--{name}`{remark}"
    secret = name in _SECRETS
    return honoured(spellings, kind, meaning, lambda value, _: {name: convert(value)}, secret)


def by_value(name: str, spellings: str, values: Mapping[str, str]) -> Flag:
    remark = ", ".join(f"{theirs} is `{ours}`" for theirs, ours in values.items())
    return sets(name, spellings, one_of(*values), values.get, f": {remark}")


def section(spellings: str, prefix: str, example: str) -> Flag:
    names, meaning = tuple(spellings.split()), f"A JSON object with the keys `{prefix}*`"
    return Flag(names, json_object(example), meaning, lambda _, __: {}, section=prefix)


def draft_length(spellings: str) -> Flag:
    remark = f", up to {MAX_DRAFT_TOKENS}. Fewer are drafted if that is faster"
    return sets("max-draft-tokens", spellings, WHOLE, lambda n: min(n, MAX_DRAFT_TOKENS), remark)


def batch_size(spellings: str) -> Flag:
    def capped(count: int) -> int | None:
        return None if count == -1 else min(count, MAX_RUNNING_REQUESTS)

    return sets("max-running-requests", spellings, WHOLE, capped, f", up to {MAX_RUNNING_REQUESTS}")


def without_effect(reason: str, *usages: str) -> list[Flag]:
    return [_flag(each, f"No effect: {reason}", lambda _, __: NoEffect(reason)) for each in usages]


def refused(reason: str, *usages: str, unless: Sequence[str] = ()) -> list[Flag]:
    """Refuse the flags, but not with an empty value or one in `unless`, which by default is off."""
    harmless = unless or (() if all(each.endswith(" X") for each in usages) else ["off"])

    def translate(value: Any, _: Others) -> Outcome:
        if value in (None, "", []) or any(_equal(value, word) for word in harmless):
            return NoEffect(ALREADY_SO)
        return Refusal(reason)

    exception = f" unless {' or '.join(f'`{word}`' for word in unless)}" if unless else ""
    return [_flag(each, f"**Refused**{exception}: {reason}", translate) for each in usages]


def _flag(usage: str, meaning: str, translate: Translator) -> Flag:
    kind = ANYTHING if usage.endswith(" X") else SWITCH
    return Flag(tuple(usage.removesuffix(" X").split()), kind, meaning, translate)


def _equal(value: Any, word: str) -> bool:
    if isinstance(value, bool):
        return word == ("on" if value else "off")
    try:
        return float(value) == float(word)
    except (ValueError, TypeError):
        return str(value).lower() == word
