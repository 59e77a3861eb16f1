"""The three things that a peer's flag can be. One string holds all spellings of one flag."""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.config import MAX_RUNNING_REQUESTS
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.cli.settings import own
from outrider.cli.settings.flag import Flag, NoEffect, Others, Outcome, Refusal, Translation
from outrider.cli.settings.kinds import ANYTHING, SECTION, SWITCH, WHOLE, ValueKind, one_of

WHOLE_DEVICE = "a model runs whole on one device, a GPU if there is one"
PLANNED = "the planner measures what pays"
SELF_TUNED = "it is chosen for this machine"
OWN_LOGS = "logs go to standard error; see --log-format and --log-requests"
TEXT_ONLY = "only text is served"
NO_ADAPTERS = "adapters are not supported; merge them into the model"
AS_PUBLISHED = "a model runs as its files describe it; change those instead"
GENERATION_ONLY = "only generation is served"
ONE_MACHINE = "a model runs on one device; --replicas spreads requests over several"
LOSSY = "it would change replies, which are always those of plain decoding"


def honoured(
    spellings: str, kind: ValueKind, meaning: str, translate: Translation, secret: bool = False
) -> Flag:
    names = tuple(spellings.split())
    return Flag(spellings=names, kind=kind, meaning=meaning, translate=translate, secret=secret)


def same_as(name: str, spellings: str, remark: str = "") -> Flag:
    ours = own.FLAGS[name]
    return honoured(spellings, ours.kind, f"`--{name}`{remark}", ours.translate, ours.secret)


def by_value(name: str, spellings: str, values: Mapping[str, str]) -> Flag:
    meaning = f"`--{name}`: {', '.join(f'{theirs} is `{ours}`' for theirs, ours in values.items())}"
    return honoured(spellings, one_of(*values), meaning, lambda word, _: {name: values[word]})


def section(spellings: str, prefix: str) -> Flag:
    return Flag(
        spellings=tuple(spellings.split()),
        kind=SECTION,
        meaning=f"A JSON object with the keys `{prefix}*`",
        translate=lambda _, __: {},
        section=prefix,
    )


def draft_length(spellings: str) -> Flag:
    def translate(count: int, _: Others) -> Outcome:
        return {"max-draft-tokens": min(count, MAX_DRAFT_TOKENS)}

    meaning = f"`--max-draft-tokens`, up to {MAX_DRAFT_TOKENS}: a ceiling for the planner"
    return honoured(spellings, WHOLE, meaning, translate)


def batch_size(spellings: str) -> Flag:
    def translate(count: int, _: Others) -> Outcome:
        return {"max-running-requests": None if count == -1 else min(count, MAX_RUNNING_REQUESTS)}

    return honoured(
        spellings, WHOLE, f"`--max-running-requests`, up to {MAX_RUNNING_REQUESTS}", translate
    )


def without_effect(
    reason: str, *, values: Sequence[str] = (), switches: Sequence[str] = ()
) -> list[Flag]:
    """`values` are the flags that take one, and `switches` those that take none."""
    return [
        Flag(
            spellings=spellings,
            kind=kind,
            meaning=reason,
            translate=lambda _, __: NoEffect(reason),
            verdict="no effect",
        )
        for spellings, kind in _listed(values, switches)
    ]


def refused(
    reason: str,
    *,
    values: Sequence[str] = (),
    switches: Sequence[str] = (),
    unless: Sequence[str] = (),
) -> list[Flag]:
    """The values in `unless` ask for what happens anyway. So do empty ones, and by default off."""
    neutral = unless or (["off"] if switches else [])

    def translate(value: Any, _: Others) -> Outcome:
        if value in (None, "", []) or any(_equal(value, word) for word in neutral):
            return NoEffect("that is so already")
        return Refusal(reason)

    meaning = f"unless {' or '.join(f'`{w}`' for w in unless)}: {reason}" if unless else reason
    return [
        Flag(spellings=names, kind=kind, meaning=meaning, translate=translate, verdict="refused")
        for names, kind in _listed(values, switches)
    ]


def _listed(
    values: Sequence[str], switches: Sequence[str]
) -> list[tuple[tuple[str, ...], ValueKind]]:
    lists = (values, ANYTHING), (switches, SWITCH)
    return [(tuple(each.split()), kind) for flags, kind in lists for each in flags]


def _equal(value: Any, word: str) -> bool:
    if isinstance(value, bool):
        return word == ("on" if value else "off")
    try:
        return float(value) == float(word)
    except (ValueError, TypeError):
        return str(value).lower() == word
