"""Tells GGUF models apart by their files' names: parts of a split, and tags like Q4_K_M."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.weights.listing import Listing, comma_list

_PART = re.compile(r"(?P<stem>.*)-(?!00000)[0-9]{5}-of-(?P<count>(?!00000)[0-9]{5})\.gguf")
# Publishers give these prefixes to the draft heads that lie beside a model.
_HEAD = re.compile(r"(.*/)?(mtp|eagle3|dflash2?|dspark)-[^/]*", re.IGNORECASE)
_USUAL_TAG = r"[IT]?Q\d\w*|B?F(?:P?16|32)|MXFP4\w*"


def gguf_models(names: Iterable[str]) -> list[str]:
    """List each model's file, or its first part. An mmproj file is a vision tower, not a model."""
    visible = (name for name in names if "/." not in f"/{name}")  # macOS leaves ._NAME twins
    files = (name for name in visible if name.lower().endswith(".gguf"))
    return sorted({first_part(name) for name in files if "mmproj" not in name.lower()})


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def parts_of(listing: Listing, name: str) -> list[str]:
    """List, in order, all the files of the model to which this file belongs."""
    if not (split := _PART.fullmatch(name)):
        return [name]
    parts = [_part(split, number) for number in range(1, int(split["count"]) + 1)]
    for part in parts:
        if part not in listing.names:
            raise ModelError(f"{listing.label} lacks {part}, a part of the split model")
    return parts


class WantedModel(NamedTuple):
    """Which GGUF model is wanted. Among both models and heads, `drafting` picks a head."""

    tag: str | None = None
    drafting: bool = False


def choose_model(label: str, models: list[str], wanted: WantedModel, default: str | None) -> str:
    """Pick a model by its tag. A folder has no `default` tag, so its user must give a path."""
    if not ((tag := wanted.tag) and _named(models, tag)):
        fitting = [each for each in models if is_head(each) == wanted.drafting]
        models = fitting or models
    if not tag and len(models) == 1:
        return models[0]
    if not (chosen := tag or default):
        raise ModelError(
            f"{label} holds several GGUF models; give the path of one: {comma_list(models)}"
        )
    matches = _named(models, chosen) or [m for m in models if _find(re.escape(chosen), m)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        problem, choices = f"has several {chosen} models", matches
    else:
        problem = f"has no GGUF model tagged {tag}" if tag else "holds several GGUF models"
        choices = [shortest_tag(model, models) for model in models]
    raise ModelError(f"{label} {problem}; give {label}:TAG with one of {comma_list(choices)}")


def _named(models: list[str], name: str) -> list[str]:
    wanted = first_part(name.lower())
    by_path = [model for model in models if model.lower() == wanted]
    return by_path or [model for model in models if model.lower().endswith(f"/{wanted}")]


def _find(pattern: str, model: str) -> list[str]:
    """Find a tag in a name. An underscore may precede a tag, but Q6_K is not Q6_K_L."""
    return re.findall(rf"(?<![a-z0-9])(?:{pattern})(?!\w)", model, re.IGNORECASE)


def shortest_tag(model: str, models: list[str]) -> str:
    for tag in reversed(_find(_USUAL_TAG, model)):
        if sum(bool(_find(tag, other)) for other in models) == 1:
            return tag
    return model


def first_part(name: str) -> str:
    return _part(split, 1) if (split := _PART.fullmatch(name)) else name


def _part(split: re.Match[str], number: int) -> str:
    return f"{split['stem']}-{number:05}-of-{split['count']}.gguf"
