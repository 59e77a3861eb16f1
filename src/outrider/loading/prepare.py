"""Does a first start's slow work ahead of time, and fails unless all of it is kept."""

from dataclasses import replace

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.loading.known_drafts import sibling_of
from outrider.loading.loader import load_choice
from outrider.loading.plan import AUTO, choose_models
from outrider.system.disk_cache import keeping_everything, require_room


def prepare(config: Config) -> list[str]:
    """Download, compile, pack and time. Gives the names of the models."""
    choice = choose_models(config)
    sibling = sibling_of(choice.target.model, choice.target.checkpoint)
    if config.draft == AUTO and sibling and not choice.draft:
        named = replace(config, draft=sibling)  # so that it says what fails
        choice = choose_models(named, choice.target.platform)
    choice = replace(choice, optional=False)
    models = [model for model in (choice.target, choice.draft) if model]
    packed = [] if choice.target.is_on_gpu else models
    try:
        require_room(sum(m.plan.weights.size for m in packed if m.checkpoint.missing_bytes))
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"cannot write the cache: {error}") from None
    with keeping_everything():
        load_choice(config, choice).close()
    return list(dict.fromkeys(model.checkpoint.name for model in models))
