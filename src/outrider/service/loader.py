"""From a config to loaded models. Whatever can be refused is refused before the slow work."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version

from outrider.backends.cpu.backend import CpuBackend, ModelPlan, plan_model
from outrider.backends.cpu.library import load_library
from outrider.backends.cpu.program import CpuProgram
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS
from outrider.core.config import Config
from outrider.core.errors import ConfigError
from outrider.core.machine import available_memory, usable_cores
from outrider.jit import instruction_sets
from outrider.jit.instruction_sets import InstructionSet
from outrider.models.registry import build_architecture, parse_config
from outrider.runner.runner import Runner
from outrider.service.memory import MemoryPlan, plan_memory
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.drafters.interface import Drafter
from outrider.speculation.drafters.lookup import LookupDrafter
from outrider.speculation.policy import AutoPolicy, FixedPolicy, Policy
from outrider.text.chat_template import ChatTemplate, read_template
from outrider.text.folder_tokenizer import load_folder_tokenizer
from outrider.text.gguf_tokenizer import load_gguf_tokenizer
from outrider.text.tokenizer import Tokenizer
from outrider.text.vocabulary import require_same_vocabulary
from outrider.weights.locate import open_checkpoint
from outrider.weights.quantization import FLOAT_TYPES

logger = logging.getLogger(__name__)

_DRAFT_PASS_ROWS = 256
# Mostly the lookup index.
_PYTHON_BYTES_PER_TOKEN = 500
_DEFAULT_DRAFT_TOKENS = {"auto": 15, "fixed": 4, "off": 0}


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    config: Config
    fingerprint: str
    backend: CpuBackend
    program: CpuProgram
    runner: Runner
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    drafters: Sequence[Drafter]
    policy: Policy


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
    policy = _policy(config, isa)
    target = _open(config.model, config, isa)
    draft = _open(config.draft, config, isa) if config.draft and policy.max_draft_tokens else None
    if draft:
        require_same_vocabulary(target.tokenizer, draft.tokenizer, draft.plan.checkpoint.name)
    elif config.draft:
        logger.warning("Speculation is off, so the draft %s is not loaded", config.draft)
    chat_template = _chat_template(template, target.tokenizer)
    memory = _fit(config, [model.plan for model in (target, draft) if model])

    backend = CpuBackend(load_library(isa), config.threads or usable_cores())
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        program, runner = _start(backend, target, memory, config.max_step_rows)
        drafters: list[Drafter] = []
        if config.lookup and policy.max_draft_tokens:
            drafters.append(LookupDrafter())
        if draft:
            _, draft_runner = _start(backend, draft, memory, _DRAFT_PASS_ROWS)
            drafters.append(ModelDrafter(draft.plan.checkpoint.name, draft_runner))
        on_failure.pop_all()
    return LoadedModel(
        config=config,
        fingerprint=f"outrider-{version('outrider')}-{target.plan.fingerprint()}",
        backend=backend,
        program=program,
        runner=runner,
        tokenizer=target.tokenizer,
        chat_template=chat_template,
        drafters=drafters,
        policy=policy,
    )


def _policy(config: Config, isa: InstructionSet) -> Policy:
    most = _DEFAULT_DRAFT_TOKENS[config.speculation]
    if config.max_draft_tokens is not None and config.speculation != "off":
        most = config.max_draft_tokens
    return AutoPolicy(most, isa.cheap_rows) if config.speculation == "auto" else FixedPolicy(most)


def _open(name: str, config: Config, isa: InstructionSet) -> _Opened:
    checkpoint = open_checkpoint(name, parse_config)
    plan = plan_model(isa, build_architecture(checkpoint), checkpoint, config.quantization)
    stored_types = {tensor.type for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1}
    running = plan.weights.type_names
    unheeded = config.quantization not in (None, "none", running.partition("+")[0])
    if unheeded and not stored_types.issubset(FLOAT_TYPES):
        logger.warning("%s is already quantized, and runs as %s", name, running)
    if checkpoint.gguf_metadata:
        tokenizer = load_gguf_tokenizer(name, checkpoint.gguf_metadata)
    else:
        tokenizer = load_folder_tokenizer(checkpoint.path)
    if (tokens := len(tokenizer.pieces)) > (rows := plan.architecture.vocab_size):
        logger.warning("%s has %d tokens but embeds only the first %d", name, tokens, rows)
    return _Opened(plan, tokenizer)


def _chat_template(chosen: str | None, tokenizer: Tokenizer) -> ChatTemplate | None:
    if chosen is not None:
        return ChatTemplate(chosen, tokenizer.named_tokens).require_working()
    if tokenizer.chat_template:
        try:
            return ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens).require_working()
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
    capacity = Capacity(rows=rows, positions=positions, pages=memory.pages)
    program = backend.load(model.plan, capacity)
    return program, Runner(program, capacity, model.vocab_size)
