"""`outrider prepare`: does a first start's slow work, and fails unless all of it is kept."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import ModelPlan
from outrider.loading.draft_choice import candidates_for
from outrider.loading.loader import load_planned
from outrider.loading.plan import plan_load
from outrider.loading.pooling import load_pooling, plan_pooling, task_of
from outrider.loading.resolve import AUTO
from outrider.system.disk_cache import cache_folder, keeping_everything, require_room


def run(arguments: Namespace) -> None:
    for config in arguments.settings.required_configs():
        models = (_prepare if task_of(config) == "generate" else _prepare_pooling)(config)
        names = " and ".join(dict.fromkeys(each.checkpoint.name for each in models))
        print(f"Prepared {names} in {cache_folder()}. Serve with the same flags.", file=sys.stderr)


def _prepare_pooling(config: Config) -> Sequence[ModelPlan]:
    plan = plan_pooling(config)
    _require_room([] if plan.own_platform.device_memory() else [plan.plan])
    with keeping_everything():
        load_pooling(config, plan).close()
    return [plan.plan]


def _prepare(config: Config) -> Sequence[ModelPlan]:
    plan = plan_load(config)
    if config.draft == AUTO and not plan.draft and (known := candidates_for(plan.target)):
        plan = plan_load(replace(config, draft=known[0].name))  # A named draft's failure is fatal.
    models = [each.plan for each in (plan.target, plan.draft) if each]
    _require_room([] if plan.target.is_on_gpu else models)
    with keeping_everything():
        load_planned(config, plan, strict=True).close()
    return models


def _require_room(repacked: Sequence[ModelPlan]) -> None:
    try:
        require_room(sum(each.weights.size for each in repacked if each.checkpoint.missing_bytes))
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"cannot write the cache: {error}") from None
