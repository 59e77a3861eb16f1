"""Opens one of Ollama's models as a checkpoint, or says why it cannot run."""

import logging
import re
from dataclasses import replace
from typing import NoReturn

from outrider.api.errors import ModelError
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.gguf.model import open_gguf
from outrider.weights.listing import list_folder
from outrider.weights.ollama.go_template import GoTemplateError, as_jinja
from outrider.weights.ollama.store import OllamaModel

logger = logging.getLogger(__name__)

_TEMPLATE_KEY = "tokenizer.chat_template"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PROMPT_ALONE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")
# Ollama's own converter leaves these marks. Its files differ from llama.cpp's in the meaning of
# keys and in the order of rows too, so that one might load and then write nonsense.
_OTHER_TOWERS = ("v.", "mm.", "a.", "model.vision_tower.")
_OWN_KEYS = re.compile(
    r"(gptoss|glm4moelite)\.block_count"
    r"|gemma3\.(mm\.tokens_per_image|rope\.(global|local)\.freq_base)"
    r"|qwen35(moe)?\.(image_token_id|ssm\.v_head_reordered|rope\.mrope_interleaved)"
)


def open_ollama(model: OllamaModel) -> Checkpoint:
    if model.fields("config").get("remote_host"):
        _refuse(model, "it is a cloud model, whose weights are on Ollama's servers")
    if model.has("tensor"):
        _refuse(model, "it is stored as separate tensors for Ollama's MLX engine, and not as GGUF")
    if len(blobs := model.blobs("model")) != 1:
        _refuse(model, f"its manifest lists {len(blobs)} files of weights, and not one")
    checkpoint = open_gguf(model.name, list_folder(blobs[0].parent, ()), [blobs[0].name])
    _refuse_own_layout(model, checkpoint)
    metadata = dict(checkpoint.gguf_metadata)
    if template := _go_template_as_jinja(model, str(metadata.get(_TEMPLATE_KEY, ""))):
        metadata[_TEMPLATE_KEY] = template
        metadata.pop(f"{_TEMPLATE_KEY}.tool_use", None)
    return replace(checkpoint, gguf_metadata=metadata, ollama=model)


def _refuse_own_layout(model: OllamaModel, checkpoint: Checkpoint) -> None:
    metadata = checkpoint.gguf_metadata
    architecture = metadata.get("general.architecture")
    if any(name.startswith(_OTHER_TOWERS) for name in checkpoint.tensors):
        _refuse(model, "its file has a layout of Ollama's own, with vision or audio tensors in it")
    if (
        any(map(_OWN_KEYS.fullmatch, metadata))
        or (architecture == "gemma3" and "tokenizer.ggml.add_padding_token" in metadata)
        or (architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama")
    ):
        _refuse(model, f"its file has Ollama's own layout of the architecture {architecture}")


def _refuse(model: OllamaModel, reason: str) -> NoReturn:
    raise ModelError(
        f"Ollama's {model.name} cannot run here: {reason}; get the same model from Hugging Face, "
        "with `outrider pull owner/name`"
    )


def _go_template_as_jinja(model: OllamaModel, own: str) -> str | None:
    """Translate Ollama's template, unless the file's `own` is the same format.

    That one is its makers', and also shows how the model reasons and calls tools.
    """
    source = model.text("template") or model.text("prompt")
    if _PROMPT_ALONE.fullmatch(source) and (own or model.fields("config").get("renderer")):
        problem = "" if own else "code inside Ollama formats its chats"
    elif not source or any(marker in own for marker in _MARKER.findall(source)):
        problem = ""
    else:
        try:
            return as_jinja(source)
        except GoTemplateError as error:
            problem = f"its Go template {error}"
    if problem:
        outcome = "the template in its file is used" if own else "chat needs --chat-template"
        logger.warning("%s: %s, so %s", model.name, problem, outcome)
    return None
