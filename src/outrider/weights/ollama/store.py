"""Finds models in Ollama's store, which is only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's *layers*, each a file in `blobs/` that is named
by its digest.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from outrider.api.errors import ModelError
from outrider.system.files import read_text

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, the service's
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_HUB_HOSTS = ("hf.co", "huggingface.co")
_NAME = re.compile(r"(?:(?:\w+://)?(?:([^/]+)/)?([^/]+)/)?([^/:]+)(?::([^/:]+))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 4 << 20


@dataclass(frozen=True)
class OllamaModel:
    manifest: Path

    @property
    def name(self) -> str:
        """Return the name as `ollama list` shows it."""
        host, namespace, model, tag = self.manifest.parts[-4:]
        owner = [host, namespace] if host != _HOST else [namespace] * (namespace != _NAMESPACE)
        return "/".join([*owner, f"{model}:{tag}"])

    @property
    def size(self) -> int:
        sizes = (layer.get("size") for _, layer in self._layers)
        return sum(size for size in sizes if isinstance(size, int))

    def has(self, kind: str) -> bool:
        return any(kind == each for each, _ in self._layers)

    def blobs(self, kind: str) -> list[Path]:
        """Return the files of the layers of one kind, such as `model`, `adapter` or `config`."""
        return [self._blob(kind, layer) for each, layer in self._layers if each == kind]

    def text(self, kind: str) -> str:
        blobs = self.blobs(kind)
        return read_text(blobs[-1], ModelError, _MAX_TEXT_BYTES) if blobs else ""

    def fields(self, kind: str) -> dict[str, Any]:
        return self._object(self.text(kind) or "{}", kind)

    def messages(self) -> list[tuple[str, str]]:
        """Return the role and the text of each of its Modelfile's MESSAGE lines."""
        with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
            listed = json.loads(self.text("messages") or "[]")
            return [(str(each["role"]), str(each["content"])) for each in listed]
        raise self._damaged("its messages are not a JSON list of roles and contents")

    @cached_property
    def _layers(self) -> list[tuple[str, dict[str, Any]]]:
        content = self._object(read_text(self.manifest, ModelError, _MAX_TEXT_BYTES), "manifest")
        layers, config = content.get("layers") or [], content.get("config")
        if not (isinstance(layers, list) and all(isinstance(each, dict) for each in layers)):
            raise self._damaged("its manifest lists no layers")
        kinds = [(str(each.get("mediaType")).removeprefix(_LAYER_TYPE), each) for each in layers]
        has_config = isinstance(config, dict) and config.get("digest")
        return [*kinds, *([("config", content["config"])] if has_config else [])]

    def _blob(self, kind: str, layer: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise self._damaged(f"its {kind} layer has no valid digest")
        path = self.manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
        if not os.path.isfile(path):  # noqa: PTH113 (Path's own may raise)
            raise self._damaged(f"its {kind} layer, {path}, is missing")
        return path

    def _object(self, text: str, kind: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(text), dict):
                return content
        raise self._damaged(f"its {kind} is not a JSON object")

    def _damaged(self, detail: str) -> ModelError:
        return ModelError(
            f"Ollama's {self.name} is damaged: {detail}; pull or create it again with Ollama"
        )


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # as Ollama trims it
    folders = [chosen] if chosen else _USUAL_STORES
    return [Path(os.path.expanduser(each)).absolute() for each in folders]  # noqa: PTH111


def closed_stores() -> list[Path]:
    """List the stores that this user may not read, as the Linux service's often is."""
    closed = []
    for store in stores():
        try:
            next((store / "manifests").iterdir(), None)
        except PermissionError:
            closed.append(store)
        except OSError:
            pass
    return closed


def ollama_models() -> Iterator[OllamaModel]:
    for store in stores():
        with contextlib.suppress(OSError):
            for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                if path.is_file():
                    yield OllamaModel(path)


def model_at(path: Path) -> OllamaModel | None:
    """Return the model whose manifest this file is, going by its place."""
    path = path.absolute()
    is_a_manifest = path.parts[-5:-4] == ("manifests",) and (path.parents[4] / "blobs").is_dir()
    return OllamaModel(path) if is_a_manifest else None


def model_named(name: str) -> OllamaModel | None:
    """Find a model in any case of letters. A hub id also finds what Ollama pulled from the hub."""
    if not (parts := _NAME.fullmatch(name.lower())):
        return None
    host, namespace, model, tag = parts.groups()
    hosts = [host] if host else [_HOST, *_HUB_HOSTS]
    stored = {
        tuple(part.lower() for part in each.manifest.parts[-4:]): each
        for each in reversed([*ollama_models()])
    }
    wanted = ((each, namespace or _NAMESPACE, model, tag or _TAG) for each in hosts)
    return next((stored[each] for each in wanted if each in stored), None)
