"""Does a first start's slow work ahead of time, and makes sure that it is kept."""

from outrider.backends.cpu.packing import cache_name
from outrider.core.config import Config
from outrider.core.disk_cache import cache_folder, require_room
from outrider.core.errors import ConfigError
from outrider.service.choice import choose_models
from outrider.service.loader import load_choice


def prepare(config: Config) -> list[str]:
    """Download, compile, pack and time. Gives the names of the models."""
    choice = choose_models(config)
    plans = [model.plan for model in (choice.target, choice.draft) if model]
    try:
        folder = cache_folder()
        names = {cache_name(plan.weights, plan.checkpoint): plan.weights.size for plan in plans}
        require_room(sum(size for name, size in names.items() if not (folder / name).exists()))
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"cannot write the cache: {error}") from None

    model = load_choice(config, choice)
    model.close()
    kept = plans[: 1 + bool(model.draft)]
    if not all((folder / cache_name(plan.weights, plan.checkpoint)).exists() for plan in kept):
        raise ConfigError(f"the packed weights could not be kept in {folder}; set OUTRIDER_CACHE")
    return [plan.checkpoint.name for plan in kept]
