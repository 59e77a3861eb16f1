"""Applies an Ollama model's context length, system message and adapters to its config."""

import logging
from dataclasses import replace

from outrider.api.config import Config, LoraAdapter
from outrider.models.gguf_config import unprefixed_metadata
from outrider.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def with_ollama_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Fill in what the config leaves open. Sampling settings count as its generation config."""
    if not (model := checkpoint.ollama):
        return config
    if model.has("messages"):
        logger.warning("%s: its Modelfile's MESSAGE lines are left out of chats", model.name)
    context = config.max_model_len
    match model.fields("params").get("num_ctx"), unprefixed_metadata(checkpoint):
        case int(stated), {"context_length": int(longest)} if not context and stated > 1:
            context = min(stated, longest, config.kv_cache_tokens or longest)
    own = (LoraAdapter(str(blob), scale=1.0) for blob in model.blobs("adapter"))
    system = model.text("system") if config.system_prompt is None else config.system_prompt
    return replace(
        config,
        max_model_len=context,
        system_prompt=system,
        adapters=(*config.adapters, *(each for each in own if each not in config.adapters)),
    )
