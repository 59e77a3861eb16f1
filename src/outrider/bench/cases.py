"""Turns workloads into the batches that are timed, refusing bad prompts before the slow work."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from outrider.api.errors import ConfigError, RequestError
from outrider.bench.workloads import Prompt, Workload
from outrider.frontend.chat.conversation import Message
from outrider.frontend.prompts import PromptEncoder
from outrider.service.service import Service

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """Holds one prompt, both as another server is sent it and as tokens for our own model."""

    content: str | list[Message]
    tokens: list[int]


CaseBatch = Sequence[Case]


def encode(encoder: PromptEncoder, prompt: Prompt, raw: bool = False) -> Case:
    """Tokenize a prompt. Text becomes a user's message, unless `raw` or the model cannot chat."""
    content = prompt.content
    if isinstance(content, str):
        if raw or not encoder.chat_format:
            return Case(content, encoder.encode(content))
        content = [{"role": "user", "content": content}]
    return Case(content, encoder.encode_chat(content))


def batches_by_workload(
    service: Service, workloads: Sequence[Workload], size: int, raw: bool = False
) -> dict[str, list[CaseBatch]]:
    """Make full batches only. Workloads are mixed into one if any is too small to fill a batch."""
    encoded = {w.name: cases for w in workloads if (cases := encode_all(service.prompts, w, raw))}
    if not encoded:
        raise ConfigError(f"no built-in prompt fits a context of {service.context} tokens")
    if any(len(cases) < size for cases in encoded.values()):
        mixed = [case for turn in zip_longest(*encoded.values()) for case in turn if case]
        if len(mixed) < size:
            raise ConfigError(
                f"--concurrency {size} needs that many prompts, but there are {len(mixed)}; "
                "give more with --prompts and --count"
            )
        encoded = {"mixed": mixed}
    return {
        name: [cases[start : start + size] for start in range(0, len(cases) - size + 1, size)]
        for name, cases in encoded.items()
    }


def encode_all(
    encoder: PromptEncoder, workload: Workload, raw: bool = False, skips_long: bool = False
) -> list[Case]:
    cases = []
    for prompt in workload.prompts:
        try:
            cases.append(encode(encoder, prompt, raw))
        except RequestError as error:
            is_long = error.code == "context_length_exceeded"
            if not (is_long and (skips_long or workload.built_in)):
                raise ConfigError(f"{prompt.origin}: {error}") from None
    if too_long := len(workload.prompts) - len(cases):
        logger.warning("%s: prompts longer than the context left out (%d)", workload.name, too_long)
    return cases
