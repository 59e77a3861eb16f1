"""`outrider pull`: downloads models with their drafts, after checking that they are supported."""

import sys
from argparse import Namespace
from dataclasses import replace

from outrider.api.config import Config
from outrider.api.errors import printable
from outrider.backends.cpu.set_trial import without_a_trial
from outrider.loading.plan import plan_load
from outrider.loading.pooling import plan_pooling, task_of
from outrider.loading.resolve import AUTO, MTP

# A server may hold the memory just now, or the model may be meant for another machine.
_ANY_MEMORY = 1 << 50


def run(arguments: Namespace) -> None:
    for config in arguments.settings.required_configs():
        with without_a_trial():
            report = _pull(replace(config, memory_limit=_ANY_MEMORY))
        print(printable(report), file=sys.stderr)


def _pull(config: Config) -> str:
    if task_of(config) != "generate":
        plan_pooling(config).downloaded()
        return f"{config.model} is on disk."
    draft = config.draft or (None if config.draft_kind else AUTO)
    plan = plan_load(replace(config, draft=draft)).downloaded()
    if plan.draft and plan.draft.name not in (MTP, config.model):
        return f"{config.model} is on disk, and so is its draft, {plan.draft.name}."
    return f"{config.model} is on disk."
