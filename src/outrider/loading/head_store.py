"""Where the heads that `outrider train` makes are kept. They take hours, so are not in the cache.

A head suits every quantization of its model. Those share a *norm digest*, since no format
quantizes a norm's weights. A light fine-tune may share it too, so each checkpoint's *content
digest* gives it a folder of its own, which it prefers.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from outrider.api.errors import ModelError
from outrider.loading.resolve import ResolvedModel
from outrider.models.heads.self_taught import SelfTaughtConfig, TrainedFor
from outrider.models.inventory import Inventory
from outrider.system.files import read_model_json

# Few, since each is a request while the model is still on the hub.
_DIGESTED_VECTORS = 3


def heads_folder() -> Path:
    if chosen := os.environ.get("OUTRIDER_HEADS"):
        return Path(chosen).expanduser()
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")  # noqa: PTH111
    return Path(data, "outrider", "heads")


def identity_of(target: ResolvedModel) -> TrainedFor:
    """Describe a downloaded model, as a head's config does. A shared head shows no local path."""
    config, checkpoint = target.model.decoder.config, target.plan.checkpoint
    return TrainedFor(
        name=target.name if checkpoint.is_from_the_hub else checkpoint.path.resolve().name,
        hidden_size=config.hidden_size,
        num_hidden_layers=len(config.layers),
        vocab_size=config.vocab_size,
        norm_digest=norm_digest(target),
        content_digest=checkpoint.content_digest,
    )


def folder_for(target: TrainedFor) -> Path:
    return heads_folder() / f"{target.norm_digest}-{target.content_digest}"


def read_head_config(folder: Path) -> SelfTaughtConfig:
    return SelfTaughtConfig.read(str(folder), read_model_json(folder / "config.json"))


def stored_heads() -> Iterator[tuple[Path, SelfTaughtConfig]]:
    """Yield every stored head that this release can read."""
    for folder in _folders():
        with contextlib.suppress(ModelError):
            yield folder, read_head_config(folder)


def find_head(target: ResolvedModel) -> Path | None:
    """Return the folder of this checkpoint's own head, or else the newest of its relatives'."""
    if not (folders := _folders()):
        return None
    prefix, checkpoint = f"{norm_digest(target)}-", target.plan.checkpoint
    related = [folder for folder in folders if folder.name.startswith(prefix)]
    if len(related) > 1 and not checkpoint.missing_bytes:
        related.sort(key=lambda folder: folder.name.endswith(checkpoint.content_digest))
    return related[-1] if related else None


def is_immature(folder: Path) -> bool:
    """Say whether a head has learned little. A damaged one is left for loading to report."""
    try:
        return not read_head_config(folder).is_mature
    except ModelError:
        return False


def _folders() -> list[Path]:
    """List the heads' folders, the newest last."""
    try:
        configs = sorted(heads_folder().glob("*/config.json"), key=os.path.getmtime)
    except OSError:
        return []
    return [config.parent for config in configs]


def norm_digest(target: ResolvedModel) -> str:
    decoder = target.model.decoder
    digest = xxhash.xxh3_64(f"{len(decoder.config.layers)} {decoder.vocab_size}".encode())
    for vector in Inventory(decoder).vectors[-_DIGESTED_VECTORS:]:
        digest.update(target.model.tensors[vector.name].floats().tobytes())
    return digest.hexdigest()
