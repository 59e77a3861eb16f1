"""From a config to loaded models. Whatever can be refused is refused before the slow work."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

from outrider.backends.cpu.backend import CpuBackend, ModelPlan, plan_model
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.program import CpuProgram
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS
from outrider.core.config import Config
from outrider.core.controls import read_step_costs
from outrider.core.errors import ConfigError, OutriderError
from outrider.core.machine import available_memory, usable_cores
from outrider.jit import instruction_sets
from outrider.jit.instruction_sets import InstructionSet
from outrider.models.registry import build_architecture, parse_config
from outrider.runner.runner import Runner
from outrider.service.defaults import sampling_defaults
from outrider.service.drafters import (
    free_drafters,
    max_draft_tokens,
    require_distinct_names,
    timed_costs,
    users_drafters,
)
from outrider.service.memory import MemoryPlan, plan_memory
from outrider.service.siblings import sibling_of
from outrider.speculation.drafters import lookup
from outrider.speculation.drafters.custom_loader import load_drafter
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.journal import Journal
from outrider.speculation.speculator import Speculation
from outrider.text.chat.format import ChatFormat
from outrider.text.chat.template import ChatTemplate, read_template
from outrider.text.chat.tool_formats.llama3 import PYTHON_TAG
from outrider.text.folder_tokenizer import load_folder_tokenizer
from outrider.text.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.tokenizer import Tokenizer
from outrider.text.vocabulary import require_same_vocabulary
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import download, open_checkpoint
from outrider.weights.quantization import FLOAT_TYPES

logger = logging.getLogger(__name__)

_DRAFT_PASS_ROWS = 256
# A token in a Python list, and in lookup's indexes.
_PYTHON_BYTES_PER_TOKEN = 40 + lookup.BYTES_PER_TOKEN
_AUTO = "auto"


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


@dataclass(frozen=True)
class _Opened:
    plan: ModelPlan
    tokenizer: Tokenizer

    @property
    def vocab_size(self) -> int:
        return min(self.plan.architecture.vocab_size, len(self.tokenizer.pieces))


def load(config: Config) -> LoadedModel:
    isa = instruction_sets.choose(config.instruction_set)
    template = None if config.chat_template is None else read_template(config.chat_template)
    most, controls = max_draft_tokens(config), config.controls
    journal = None if controls.log_file is None else Journal(controls.log_file)
    own_drafters = [load_drafter(spec) for spec in config.drafters] if most else []
    if not most and (config.draft not in (None, _AUTO) or config.drafters):
        logger.warning("Speculation is off, so no draft or drafter is loaded")
    target = _open(config.model, config, isa)
    draft, draft_note = _choose_draft(config, target, isa) if most else (None, None)
    chat_format = _chat_format(template, target.tokenizer)
    memory = _fit(config, [model.plan for model in (target, draft) if model])

    with ExitStack() as cleanup:
        drafters = free_drafters(config, target.tokenizer) if most else []
        drafters += users_drafters(own_drafters, target.tokenizer, target.vocab_size, cleanup)
        draft_names = [draft.plan.checkpoint.name] if draft else []
        require_distinct_names([drafter.name for drafter in drafters] + draft_names)
        backend = CpuBackend(load_library(isa), config.threads or usable_cores())
        cleanup.callback(backend.close)
        pool, drafter_costs, small = backend.pool, {}, None
        program, runner = _start(backend, target, memory, config.max_step_rows)
        if draft:
            small = LoadedDraft(draft_names[0], *_start(backend, draft, memory, _DRAFT_PASS_ROWS))
            drafters.append(ModelDrafter(small.name, small.runner, config.lookup))
            drafter_costs[small.name] = timed_costs(draft.plan, small.runner, pool)
        # With nothing to plan, any costs will do, and nothing need be timed.
        table = read_step_costs(controls.step_costs) if most else {1: 1.0, 2: 2.0}
        speculation = Speculation(
            drafters=drafters,
            target_costs=Costs(table) if table else timed_costs(target.plan, runner, pool),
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
            defaults=sampling_defaults(target.plan.checkpoint),
            speculation=speculation,
            draft=small,
            draft_note=draft_note,
            close=cleanup.pop_all().close,
        )


def _choose_draft(
    config: Config, target: _Opened, isa: InstructionSet
) -> tuple[_Opened | None, str | None]:
    """The draft model, and what to tell the user about that choice."""
    if config.draft and config.draft != _AUTO:
        return _open_draft(config.draft, target, config, isa), None
    sibling = sibling_of(target.plan.checkpoint)
    if not config.draft:
        return None, sibling and f"none; --draft auto would add {sibling}, which is likely to pay"
    if sibling is None:
        return None, "none, since --draft auto knows no small sibling of this model"
    try:
        draft = _open_draft(sibling, target, config, isa)
        _fit(config, [target.plan, draft.plan])
    except OutriderError as error:
        logger.warning("Going on without the draft %s: %s", sibling, error)
        return None, f"none, since {sibling} cannot be used"
    return draft, f"{sibling}, picked by --draft auto"


def _open_draft(name: str, target: _Opened, config: Config, isa: InstructionSet) -> _Opened:
    draft = _open(name, config, isa, target.plan.checkpoint)
    require_same_vocabulary(target.tokenizer, draft.tokenizer, draft.plan.checkpoint.name)
    return draft


def _open(
    name: str, config: Config, isa: InstructionSet, target: Checkpoint | None = None
) -> _Opened:
    checkpoint = open_checkpoint(name, parse_config)
    if checkpoint.missing_bytes:
        build_architecture(checkpoint)  # refuses what would be downloaded in vain
        checkpoint = download(checkpoint)
    # A model that drafts for itself keeps its types, and so shares its weights.
    drafting = target is not None and not checkpoint.path.samefile(target.path)
    architecture = build_architecture(checkpoint)
    plan = plan_model(isa, architecture, checkpoint, config.quantization, drafting)
    stored_types = {tensor.type for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1}
    running = plan.weights.type_names
    unheeded = config.quantization not in (None, "none", running.partition("+")[0])
    if unheeded and not (drafting or stored_types.issubset(FLOAT_TYPES)):
        logger.warning("%s is already quantized, and runs as %s", name, running)
    if checkpoint.gguf_metadata:
        tokenizer = load_gguf_tokenizer(name, checkpoint.gguf_metadata)
    else:
        tokenizer = load_folder_tokenizer(checkpoint.path)
    if (tokens := len(tokenizer.pieces)) > (rows := plan.architecture.vocab_size):
        logger.warning("%s has %d tokens but embeds only the first %d", name, tokens, rows)
    return _Opened(plan, tokenizer)


def _chat_format(chosen: str | None, tokenizer: Tokenizer) -> ChatFormat | None:
    names, python_tag = tokenizer.named_tokens, tokenizer.token_named(PYTHON_TAG)
    if chosen is not None:
        return ChatFormat(ChatTemplate(chosen, names).require_working(), None, python_tag)
    if tokenizer.chat_template:
        try:
            template = ChatTemplate(tokenizer.chat_template, names).require_working()
            source = tokenizer.tool_template
            return ChatFormat(template, ChatTemplate(source, names) if source else None, python_tag)
        except ConfigError as error:  # completions can still be served
            logger.warning("Chat needs --chat-template: %s", error)
    return None


def _fit(config: Config, plans: Sequence[ModelPlan]) -> MemoryPlan:
    return plan_memory(
        config,
        available=available_memory(),
        weight_bytes=sum(plan.weights.size for plan in plans),
        page_bytes=sum(plan.page_bytes for plan in plans) + PAGE_TOKENS * _PYTHON_BYTES_PER_TOKEN,
        model_context=plans[0].architecture.max_positions,
    )


def _start(
    backend: CpuBackend, model: _Opened, memory: MemoryPlan, rows: int
) -> tuple[CpuProgram, Runner]:
    positions = min(memory.context, model.plan.architecture.max_positions)
    capacity = Capacity(
        rows=rows, positions=positions, pages=memory.pages, idle_pages=memory.idle_pages
    )
    program = backend.load(model.plan, capacity)
    return program, Runner(program, capacity, model.vocab_size)
