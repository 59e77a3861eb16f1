"""Applies an Ollama model's context length, messages, template and adapters to its config."""

import re
from contextlib import suppress
from dataclasses import replace

from outrider.api.config import Config, LoraAdapter
from outrider.api.errors import ConfigError, RequestError
from outrider.frontend.chat.template import ChatTemplate
from outrider.models.gguf_config import unprefixed_metadata
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.ollama.go_template import GoTemplateError, as_jinja
from outrider.weights.ollama.store import OllamaModel

_PROBE = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]
_MARKER = re.compile(r"<[^<>\s]+>")


def with_ollama_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Fill in what the config leaves open. Sampling settings count as its generation config."""
    if not (model := checkpoint.ollama):
        return config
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
        example_messages=config.example_messages or tuple(model.messages()),
        chat_template=config.chat_template or _customized_template(model, checkpoint),
        adapters=(*config.adapters, *(each for each in own if each not in config.adapters)),
    )


def _customized_template(model: OllamaModel, checkpoint: Checkpoint) -> str | None:
    """Return the Modelfile's template in Jinja, if it writes words that the file's own does not."""
    own = str(checkpoint.gguf_metadata.get("tokenizer.chat_template", ""))
    with suppress(GoTemplateError, ConfigError, RequestError):
        theirs = as_jinja(model.text("template") or model.text("prompt"))
        if own and _words_of(theirs) - _words_of(own):
            return theirs
    return None


def _words_of(template: str) -> set[str]:
    rendered = ChatTemplate(template, {"bos_token": "", "eos_token": ""}).render(_PROBE, 1 << 16)
    return set(re.findall(r"[^\W\d_]+", _MARKER.sub(" ", rendered)))
