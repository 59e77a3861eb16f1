"""Matches a request's `model` with the served names. To a lone model, `gpt-4o` is only a label."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from outrider.api.config import Config
from outrider.api.errors import RequestError
from outrider.api.hub_names import without_hub_address

MODEL_NOT_FOUND = "model_not_found"
_MAX_LENGTH = 512
_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors|bin|pth?)$")
_QUANTIZATION = re.compile(r"[-_.:](?:ud-)?([it]?q\d\w*|b?fp?(?:16|32)|mxfp4\w*)$")
_HUB_CACHE = re.compile(r".*models--([^/]+?)--([^/]+)/snapshots/[^/]+")
_PARAMETER_COUNT = re.compile(r"(?<![a-z\d.])(\d+x)?\d+(\.\d+)?[bm](?![a-z\d])")
# What clients hard-code. A gateway may put its provider's name in front, as in `openai/gpt-4o`.
_LABEL = re.compile(r"((chat)?gpt-\d|o\d-|claude-|gemini-)[^/]*|n/a")
_PROVIDERS = {
    *("openai", "azure", "anthropic", "google", "openrouter", "litellm_proxy", "custom_openai"),
    *("outrider", "hosted_vllm", "vllm", "lm_studio", "ollama", "ollama_chat", "local", "models"),
}
# Two providers also own models on the hub.
_PROVIDERS_HUB_ID = re.compile(r"openai/(gpt-oss|whisper|clip).*|google/(?!gemini-).*")


class _Name(NamedTuple):
    """Holds the parts of a hub id, path or file name. Only a hub id has an `owner`."""

    owner: str
    words: tuple[str, ...]
    quantization: str

    @classmethod
    def of(cls, text: str) -> Self:
        *folders, name = _HUB_CACHE.sub(r"\1/\2", text.replace("\\", "/")).rstrip("/").split("/")
        stem = _FILE_ENDING.sub("", name.rpartition(":")[2] if _FILE_ENDING.search(name) else name)
        tag = _QUANTIZATION.search(stem := re.sub(r":(latest|main)$", "", stem))
        words = re.findall(r"[^\W\d_]+|\d+", stem[: tag.start()] if tag else stem)
        # A conversion to GGUF is the same model, whoever published it.
        has_owner = len(folders) == 1 and folders[0] not in _PROVIDERS and "gguf" not in name
        owner = folders[0] if has_owner else ""
        return cls(owner, tuple(word for word in words if word != "gguf"), tag[1] if tag else "")

    def is_same_model(self, other: "_Name") -> bool:
        details = (self.owner, other.owner), (self.quantization, other.quantization)
        return self.words == other.words and all(a == b or not (a and b) for a, b in details)

    def shortens(self, other: "_Name") -> bool:
        """Tell whether this abbreviates the other, as `smollm2:135m` does `SmolLM2-135M-Chat`."""
        in_full = self._replace(words=other.words)
        return set(self.words) <= set(other.words) and in_full.is_same_model(other)


def require_served(requested: str | None, config: Config) -> None:
    """Raise the error that becomes a 404, if the name is clearly another model's."""
    listed = config.served_model_names or [config.model]
    if not requested or requested in listed:
        return
    shown = requested[:_MAX_LENGTH]
    if _is_another(without_hub_address(shown.strip()).lower(), [*listed, *_names_of(config.model)]):
        raise not_served(shown, listed)


def matching_name(requested: str, names: Collection[str]) -> str | None:
    """Return the one name among several that is meant. A mere label, like `gpt-4o`, means none."""
    if requested in names:
        return requested
    spelled = without_hub_address(requested[:_MAX_LENGTH].strip()).lower()
    provider, _, rest = spelled.partition("/")
    spellings = [spelled, rest] if provider in _PROVIDERS else [spelled]
    for key in (_without_latest, _last_part, _stem):
        for wanted in map(_without_latest, spellings):
            if len(found := [name for name in names if key(name.lower()) == wanted]) == 1:
                return found[0]
    return None


def not_served(requested: str, names: Sequence[str]) -> RequestError:
    message = f"the model {requested[:_MAX_LENGTH]!r} is not served here; this server has "
    return RequestError(message + (", ".join(names) or "none"), "model", MODEL_NOT_FOUND)


def _without_latest(name: str) -> str:
    return name.removesuffix(":latest")


def _last_part(name: str) -> str:
    """Drop a name's owner or folders."""
    return _without_latest(name).rstrip("/").rpartition("/")[2]


def _stem(name: str) -> str:
    return _FILE_ENDING.sub("", _last_part(name))


def _names_of(model: str) -> list[str]:
    """List the model's names. A file also goes by the name of its folder or repository."""
    if os.path.exists(model):  # noqa: PTH110 (Path's own can raise)
        model = str(Path(model).absolute())
    holder = re.sub(r"[:/][^:/]*$", "", model) if _FILE_ENDING.search(model.lower()) else ""
    tag = _Name.of(model.lower()).quantization
    return [model, f"{holder}:{tag}" if tag else holder] if holder else [model]


def _is_another(requested: str, served: list[str]) -> bool:
    name, ours = _Name.of(requested), [_Name.of(each.lower()) for each in served]
    if any(map(name.is_same_model, ours)) or _LABEL.fullmatch(requested):
        return False
    if _FILE_ENDING.search(requested):
        return True
    if "/" in requested or "\\" in requested:
        provider, _, rest = requested.partition("/")
        is_a_prefix = provider in _PROVIDERS and not _PROVIDERS_HUB_ID.fullmatch(requested)
        return not is_a_prefix or _is_another(rest, served)
    # A bare name is a label, unless it and ours both state a size, as `SmolLM2-1.7B` does.
    sized = [each for each in served if _PARAMETER_COUNT.search(each.lower())]
    return bool(sized and _PARAMETER_COUNT.search(requested)) and not any(map(name.shortens, ours))
