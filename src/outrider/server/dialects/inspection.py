"""Answers `/v1/models`, `/props` and `/slots`, none of which holds any text of a request."""

import math

from outrider.engine.stats import SequenceStats
from outrider.frontend.frontend import Frontend, FrontendModel
from outrider.server.dialects.base import Json
from outrider.server.dialects.chat import ChatBody
from outrider.server.dialects.llama_cpp import described_rules, described_settings
from outrider.service.service import Service


def properties(frontend: Frontend, max_running: int) -> Json:
    model, chat = frontend.model, frontend.model.chat_format
    return {
        "default_generation_settings": {"n_ctx": frontend.context, "params": _chat_settings(model)},
        "total_slots": max_running,
        "model_alias": model.config.name,
        "model_path": model.config.model,
        "modalities": {"vision": False, "audio": False},
        "chat_template": chat.template.source if chat else "",
        "chat_template_caps": dict.fromkeys(
            ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls"), bool(chat)
        ),
        "bos_token": model.tokenizer.named_tokens.get("bos_token", ""),
        "eos_token": model.tokenizer.named_tokens.get("eos_token", ""),
        "build_info": model.fingerprint,
        "is_sleeping": False,
        "endpoint_slots": True,
        "endpoint_props": False,
        "endpoint_metrics": True,
    }


def _chat_settings(model: FrontendModel) -> Json:
    """Describe the settings of a chat request that gives none of its own."""
    request = ChatBody(messages=[{"role": "user", "content": ""}]).to_request(model.defaults)
    params, biases = model.rules.applied_to(request.params), model.rules.biases
    banned = [run for run, bias in biases.biases.items() if bias == -math.inf]
    of_the_model = {
        "max_length": request.options.max_length,
        "suppress_tokens": [run[0] for run in banned if len(run) == 1],
        "begin_suppress_tokens": biases.never_first,
        "bad_words_ids": [run for run in banned if len(run) > 1],
        "sequence_bias": [pair for pair in biases.biases.items() if pair[1] > -math.inf],
    }
    described = described_settings(params, request.options) | described_rules(params)
    return described | {name: value for name, value in of_the_model.items() if value}


def slots(service: Service) -> list[Json]:
    running = service.stats().running
    common = {"n_ctx": service.context, "speculative": bool(service.model.speculation.drafters)}
    return [
        {"id": slot, **common, "is_processing": slot < len(running)}
        | (_activity(running[slot]) if slot < len(running) else {})
        for slot in range(service.model.config.max_running_requests)
    ]


def _activity(sequence: SequenceStats) -> Json:
    progress = {
        "has_next_token": not sequence.finished,
        "n_remain": sequence.remaining,
        "n_decoded": sequence.generated,
    }
    return {
        "id_task": sequence.id,
        "params": described_settings(sequence.request.params, sequence.request.options),
        "next_token": [progress],
    }
