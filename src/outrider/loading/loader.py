"""Loads a config's models. Every check that can come before a large download does so."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import Backend, ModelPlan
from outrider.backends.model_runner import ModelRunner
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.defaults import read_generation_config
from outrider.frontend.frontend import FrontendModel
from outrider.loading.adapters import AdapterLoader
from outrider.loading.costs import target_costs
from outrider.loading.fingerprint import fingerprint_of
from outrider.loading.memory import MemoryPlan
from outrider.loading.plan import LoadPlan, max_draft_tokens, plan_load
from outrider.loading.resolve import ResolvedHead, ResolvedModel
from outrider.loading.start import LoadedDraft, start_models
from outrider.speculation.drafters.custom.drafter import CustomDrafter
from outrider.speculation.drafters.custom.loader import load_drafter
from outrider.speculation.drafters.forced import ForcedDrafter
from outrider.speculation.drafters.interface import BatchDrafter
from outrider.speculation.drafters.lookup import LookupDrafter, PredictionDrafter
from outrider.speculation.plan_log import PlanLog
from outrider.speculation.speculator import SpeculatorSetup
from outrider.worker.model_worker import ModelWorker


@dataclass(frozen=True, kw_only=True)
class LoadedModel(FrontendModel):
    backend: Backend
    plan: ModelPlan
    runner: ModelRunner
    worker: ModelWorker
    memory: MemoryPlan
    speculation: SpeculatorSetup
    draft: LoadedDraft | None
    draft_note: str | None
    adapter_loader: AdapterLoader
    close: Callable[[], None]


def load(config: Config) -> LoadedModel:
    return load_planned(config, plan_load(config))


def load_planned(
    config: Config, plan: LoadPlan, strict: bool = False, backend: Backend | None = None
) -> LoadedModel:
    """Download, and load onto a shared `backend` or onto one of the model's own.

    If `strict`, any draft's failure is fatal.
    """
    target, controls = plan.target, config.controls
    config = replace(plan.config, threads=config.threads)  # It has what the model's files add.
    chat_format = chat_format_of(target.tokenizer, config.chat_template)
    defaults, rules = read_generation_config(
        target.plan.checkpoint, target.tokenizer, target.vocab_size, config
    )
    plan_log = None if controls.log_file is None else PlanLog(controls.log_file)
    custom = [load_drafter(spec) for spec in config.drafters] if max_draft_tokens(config) else []

    with ExitStack() as cleanup:
        if backend is None:
            backend = target.platform.start()  # This checks the kernels.
            cleanup.callback(backend.close)
        plan = plan.downloaded(strict)
        target, draft = plan.target, plan.draft
        usual = draft.model.default_draft_tokens if isinstance(draft, ResolvedHead) else None
        drafters = _drafters_without_weights(config, target, custom, cleanup)
        names = [each.name for each in (*drafters, draft) if each]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"two drafters are called {repeated!r}; give one another `name`")
        runner, worker, started = start_models(backend, plan, config, chat_format)
        adapters = AdapterLoader(config, target, backend, runner)
        speculation = SpeculatorSetup(
            drafters=[*drafters, started.drafter] if started else drafters,
            target_costs=target_costs(config, target.plan, worker, backend),
            drafter_costs={started.name: started.costs} if started else {},
            max_draft_tokens=max_draft_tokens(config, usual),
            fixed=config.speculation == "fixed",
            has_leaves=worker.capacity.has_leaves,
            strict=config.strict_drafters,
            controls=controls,
            plan_log=plan_log,
        )
        return LoadedModel(
            config=config,
            fingerprint=fingerprint_of(
                config, target, runner, chat_format, defaults, rules, adapters.digests
            ),
            backend=backend,
            plan=target.plan,
            runner=runner,
            worker=worker,
            memory=plan.memory,
            tokenizer=target.tokenizer,
            chat_format=chat_format,
            defaults=defaults,
            rules=rules,
            speculation=speculation,
            draft=started,
            draft_note=plan.draft_note,
            adapter_loader=adapters,
            close=cleanup.pop_all().close,
        )


def _drafters_without_weights(
    config: Config, target: ResolvedModel, custom: Sequence[object], cleanup: ExitStack
) -> list[BatchDrafter]:
    """List them in order: the first to propose a token gets the credit for it."""
    if not max_draft_tokens(config):
        return []
    tokenizer = target.tokenizer
    drafters: list[BatchDrafter] = [ForcedDrafter(), PredictionDrafter()]
    if config.lookup:
        encode = partial(tokenizer.encode, add_special_tokens=False)
        drafters.append(LookupDrafter(tokenizer.pieces, encode, config.reply_memory))
    for each in custom:
        drafters.append(drafter := CustomDrafter(each, tokenizer, target.vocab_size))
        cleanup.callback(drafter.close)
    return drafters
