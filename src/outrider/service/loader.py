"""From a config to loaded models. Whatever can be refused is refused before the slow work."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.program import CpuProgram
from outrider.core.backend import Capacity
from outrider.core.config import Config
from outrider.core.errors import ConfigError
from outrider.core.machine import usable_cores
from outrider.runner.runner import Runner
from outrider.service.choice import Choice, Opened, choose_models, download_models
from outrider.service.costs import target_costs, timed_costs
from outrider.service.defaults import sampling_defaults
from outrider.service.drafters import (
    free_drafters,
    max_draft_tokens,
    require_distinct_names,
    users_drafters,
)
from outrider.service.memory import MemoryPlan
from outrider.speculation.drafters.custom_loader import load_drafter
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.journal import Journal
from outrider.speculation.speculator import Speculation
from outrider.text.chat.format import ChatFormat
from outrider.text.chat.template import ChatTemplate, read_template
from outrider.text.chat.tool_formats.llama3 import PYTHON_TAG
from outrider.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DRAFT_PASS_ROWS = 256


class LoadedDraft(NamedTuple):
    name: str
    program: CpuProgram
    runner: Runner


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    config: Config
    fingerprint: str
    backend: CpuBackend
    program: CpuProgram
    runner: Runner
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    defaults: Mapping[str, float]
    speculation: Speculation
    draft: LoadedDraft | None
    draft_note: str | None
    close: Callable[[], None]


def load(config: Config) -> LoadedModel:
    return load_choice(config, choose_models(config))


def load_choice(config: Config, choice: Choice) -> LoadedModel:
    chat_format = chat_format_of(config, choice.target.tokenizer)
    most, controls = max_draft_tokens(config), config.controls
    journal = None if controls.log_file is None else Journal(controls.log_file)
    own_drafters = [load_drafter(spec) for spec in config.drafters] if most else []
    choice = download_models(choice, config)
    target, draft, memory = choice.target, choice.draft, choice.memory

    with ExitStack() as cleanup:
        drafters = free_drafters(config, target.tokenizer) if most else []
        drafters += users_drafters(own_drafters, target.tokenizer, target.vocab_size, cleanup)
        draft_names = [draft.checkpoint.name] if draft else []
        require_distinct_names([drafter.name for drafter in drafters] + draft_names)
        backend = CpuBackend(
            load_library(target.plan.weights.isa), config.threads or usable_cores()
        )
        cleanup.callback(backend.close)
        pool, drafter_costs, small = backend.pool, {}, None
        program, runner = _start(backend, target, memory, config.max_step_rows)
        if draft:
            small = LoadedDraft(draft_names[0], *_start(backend, draft, memory, _DRAFT_PASS_ROWS))
            drafters.append(ModelDrafter(small.name, small.runner, config.lookup))
            drafter_costs[small.name] = timed_costs(draft.plan, small.runner, pool)
        speculation = Speculation(
            drafters=drafters,
            target_costs=target_costs(config, target.plan, runner, pool),
            drafter_costs=drafter_costs,
            max_draft_tokens=most,
            fixed=config.speculation == "fixed",
            strict=config.strict_drafters,
            controls=controls,
            journal=journal,
        )
        return LoadedModel(
            config=config,
            fingerprint=f"outrider-{version('outrider')}-{target.plan.fingerprint()}",
            backend=backend,
            program=program,
            runner=runner,
            tokenizer=target.tokenizer,
            chat_format=chat_format,
            defaults=sampling_defaults(target.checkpoint),
            speculation=speculation,
            draft=small,
            draft_note=choice.draft_note,
            close=cleanup.pop_all().close,
        )


def chat_format_of(config: Config, tokenizer: Tokenizer) -> ChatFormat | None:
    names, python_tag = tokenizer.named_tokens, tokenizer.token_named(PYTHON_TAG)
    if config.chat_template is not None:
        chosen = read_template(config.chat_template)
        return ChatFormat(ChatTemplate(chosen, names).require_working(), None, python_tag)
    if tokenizer.chat_template:
        try:
            template = ChatTemplate(tokenizer.chat_template, names).require_working()
            source = tokenizer.tool_template
            return ChatFormat(template, ChatTemplate(source, names) if source else None, python_tag)
        except ConfigError as error:  # completions can still be served
            logger.warning("Chat needs --chat-template: %s", error)
    return None


def _start(
    backend: CpuBackend, model: Opened, memory: MemoryPlan, rows: int
) -> tuple[CpuProgram, Runner]:
    positions = min(memory.context, model.plan.architecture.max_positions)
    capacity = Capacity(
        rows=rows, positions=positions, pages=memory.pages, idle_pages=memory.idle_pages
    )
    program = backend.load(model.plan, capacity)
    return program, Runner(program, capacity, model.vocab_size)
