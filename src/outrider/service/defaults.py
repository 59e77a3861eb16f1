"""The sampling settings that a model's makers recommend, for requests that name none."""

import logging
from typing import Any

from outrider.core.errors import RequestError
from outrider.core.files import read_model_json
from outrider.core.params import SamplingParams
from outrider.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# Our name, then those in a generation_config.json and in a GGUF file.
_NAMES = (
    ("temperature", "temperature", "general.sampling.temp"),
    ("top_k", "top_k", "general.sampling.top_k"),
    ("top_p", "top_p", "general.sampling.top_p"),
    ("min_p", "min_p", "general.sampling.min_p"),
    ("repetition_penalty", "repetition_penalty", "general.sampling.penalty_repeat"),
    ("max_tokens", "max_new_tokens", ""),
)


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.path / "generation_config.json"
    settings = read_model_json(path) if path.is_file() else {}
    defaults = {}
    for name, in_json, in_gguf in _NAMES:
        if (value := settings.get(in_json, checkpoint.gguf_metadata.get(in_gguf))) is None:
            continue
        try:
            SamplingParams(**{name: value})
        except RequestError as error:
            logger.warning("Passing over a default of %s: %s", checkpoint.name, error)
        else:
            defaults[name] = value
    return defaults
