"""Writes models as Ollama stores them."""

import hashlib
import json
from pathlib import Path


def write_ollama_model(root, name, gguf_path, config=None, **layers):
    """Return the manifest's path. Set OLLAMA_MODELS to `root` for the name to be found.

    Each layer, such as `system`, `template`, `params` or `adapter`, is text, a file, or a value to
    write as JSON. Without a `gguf_path`, the model has no weights.
    """
    (root / "blobs").mkdir(parents=True, exist_ok=True)

    def blob(media_type, value):
        text = value if isinstance(value, str | Path) else json.dumps(value)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    layers = ({"model": Path(gguf_path)} if gguf_path else {}) | layers
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob(
            "application/vnd.docker.container.image.v1+json", config or {"model_format": "gguf"}
        ),
        "layers": [blob(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()],
    }
    model, _, tag = name.partition(":")
    parts = model.split("/")
    parts[:0] = ["registry.ollama.ai", "library"][: 3 - len(parts)]
    path = root.joinpath("manifests", *parts, tag or "latest")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path
