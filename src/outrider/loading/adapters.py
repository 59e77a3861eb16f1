"""Finds a model's LoRA adapters, and loads them at the start or when a caller first asks."""

import os
import threading
from collections.abc import Sequence

import xxhash

from outrider.api.adapters import LoRARequest
from outrider.api.config import Config, LoraAdapter
from outrider.api.errors import ConfigError, RequestError
from outrider.backends.interface import Backend
from outrider.backends.model_runner import ModelRunner
from outrider.frontend.adapters import AdapterChoices
from outrider.loading.plan import memory_for
from outrider.loading.resolve import ResolvedModel
from outrider.models.adapters import Adapter
from outrider.system.progress import format_bytes
from outrider.weights.adapters.locate import open_adapter


class AdapterLoader:
    """Puts adapters into a running model. `digests` are hashes of those that the config names."""

    def __init__(
        self, config: Config, target: ResolvedModel, backend: Backend, runner: ModelRunner
    ) -> None:
        self._target, self._backend, self._runner = target, backend, runner
        self._on_request, self._lock = config.enable_lora, threading.Lock()
        self._named = _ids_by_place(config.adapters)
        self._requested: dict[tuple[str, int], int] = {}
        self.digests = [self._load(adapter) for adapter in target.adapters]

    def id_for(self, request: LoRARequest, choices: AdapterChoices) -> int:
        """Return an adapter's id. If it is new, load it, and add it to the `choices`."""
        path = os.fspath(request.lora_path)
        if (named := self._named.get(place := _place(path))) is not None:
            return named
        if not self._on_request:
            message = f"the adapter {path} is not loaded; give LLM enable_lora=True, or adapters"
            raise RequestError(message, "lora_request")
        if (key := (place, request.lora_int_id)) not in self._requested:
            with self._lock:
                if key not in self._requested:
                    self._load(self._found(path))
                    choices.all.append(LoraAdapter(path))
                    self._requested[key] = len(choices.all) - 1
        return self._requested[key]

    def _found(self, path: str) -> Adapter:
        adapter = self._target.fitted(open_adapter(path))
        if adapter.size > (free := memory_for(self._target)):
            raise ConfigError(
                f"not enough memory: the adapter {path} needs {format_bytes(adapter.size)}, but "
                f"{format_bytes(free)} is available; name it in `adapters` to plan for it"
            )
        return self._target.with_weights(adapter)

    def _load(self, adapter: Adapter) -> str:
        adapter.require_unchanged(self._target.model.tensors)
        weights, digest = adapter.read(), xxhash.xxh3_64()
        for matrix in sorted(weights, key=lambda matrix: matrix.name):
            for part in matrix.name.encode(), *(each.tobytes() for each in weights[matrix]):
                digest.update(part)
        with self._backend.turns:
            self._runner.add_adapter(weights)
        return digest.hexdigest()


def _ids_by_place(adapters: Sequence[LoraAdapter]) -> dict[str, int]:
    return {_place(each.path): id_ for id_, each in enumerate(adapters)}


def _place(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (Path's may raise)
