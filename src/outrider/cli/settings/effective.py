"""Decides which value of each setting applies, and builds the `Config` from them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from outrider.api.config import Config, LoraAdapter
from outrider.api.controls import PlannerControls
from outrider.api.errors import ConfigError, check_count
from outrider.api.params import LLAMA_CPP_FIELDS
from outrider.cli.settings import own
from outrider.cli.settings.flag import Fallback, Given, More, NoEffect, OfTheDraft, Refusal
from outrider.cluster.placement import MAX_REPLICAS, refuse_a_numbered_gpu
from outrider.frontend.chat.conversation import effort_arguments
from outrider.server.settings import ServerSettings

Built = TypeVar("Built")

_RANK_OF_THE_FILE = 0


class SettingsError(ConfigError):
    """Lists all that is wrong with the settings, so that one round of edits can fix it."""

    def __init__(self, lines: Sequence[str]) -> None:
        super().__init__(". ".join(lines))
        self.lines = lines


@dataclass
class EffectiveSettings:
    """Holds each setting's winning value by our flag's name, or by `$NAME` if it is exported.

    If models are listed, each of the `entries` has one's own settings over these common ones.
    """

    chosen: dict[str, Given] = field(default_factory=dict)
    without_effect: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    entries: list["EffectiveSettings"] = field(default_factory=list)

    @classmethod
    def of(cls, givens: Sequence[Given]) -> "EffectiveSettings":
        """Translate the flags into our settings. Of two values for one setting, the later wins."""
        settings, others = cls(), {given.flag.spellings[0]: given.value for given in givens}
        choices, problems = list[tuple[str, Given]](), list[str]()
        for flag, value, origin, rank in givens:
            try:
                outcome = flag.translate(value, others)
            except ConfigError as error:
                problems.append(str(error))
                continue
            match outcome:
                case Refusal(reason):
                    problems.append(f"{origin} is refused: {reason}")
                case NoEffect(reason):
                    settings.without_effect[origin] = reason
                case _:
                    for name, each in outcome.items():
                        choices.append((name, Given(flag, each, origin, rank)))
        if problems := [*problems, *_disagreements_in_the_file(choices)]:
            raise SettingsError(list(dict.fromkeys(problems)))
        draft_rank = max((each.rank for name, each in choices if name == "draft"), default=0)
        for name, chosen in sorted(choices, key=lambda pair: isinstance(pair[1].value, More)):
            if not isinstance(chosen.value, OfTheDraft):
                settings._choose(name, chosen)
            elif chosen.rank >= draft_rank:
                settings._choose(name, chosen._replace(value=chosen.value.value))
        return settings

    def get(self, name: str) -> Any:
        return self.chosen[name].value if name in self.chosen else None

    @property
    def names_one_model(self) -> bool:
        return len(self._named) == 1 and not self.get("models-dir")

    def config(self) -> Config:
        """Return the model's config, for a command that runs only one."""
        if len(self._named) > 1:
            raise ConfigError("several models are listed, and this command takes one; give MODEL")
        return self.required_configs()[0]

    def required_configs(self) -> list[Config]:
        if not self._named:
            raise ConfigError(
                "no model is named; give a Hugging Face id, a folder or a GGUF file as MODEL"
            )
        return self.configs()

    def configs(self) -> list[Config]:
        """Return the configs of the models that are named, which may be none."""
        if not self.names_one_model:
            self._refuse_what_fits_one_model()
        configs = [self._with_its_share(each)._config() for each in self._named]
        names = Counter(name for each in configs for name in _names_of(each))
        if repeated := next((name for name, count in names.items() if count > 1), None):
            raise ConfigError(
                f"two models or adapters are called {repeated}; remove one, or rename it"
            )
        return configs

    def config_for(self, model: str) -> Config:
        """Return the common settings for a model that was found on disk, given its path.

        The draft of a path is downloaded only if `auto` asks for that, so `auto` is left out.
        """
        self._refuse_what_fits_one_model()
        common = EffectiveSettings(self.chosen | {"model": Given(own.FLAGS["model"], model, "")})
        config = self._with_its_share(common)._config()
        return replace(config, draft=None) if config.draft == "auto" else config

    def check(self) -> None:
        """Build all that a server would, which checks it."""
        self.configs(), self.server(), self.replicas()
        if not self.names_one_model:
            self.config_for("any")

    @property
    def _named(self) -> list["EffectiveSettings"]:
        return self.entries or [self] * ("model" in self.chosen)

    def _with_its_share(self, one: "EffectiveSettings") -> "EffectiveSettings":
        """Drop the common limit on memory, where that is the budget of several models."""
        if self.names_one_model or one.chosen.get("memory-limit") != self.chosen.get(
            "memory-limit"
        ):
            return one
        return EffectiveSettings({k: v for k, v in one.chosen.items() if k != "memory-limit"})

    def _refuse_what_fits_one_model(self) -> None:
        served = "several are served" if self._named else "all those on disk are served"
        problems = [
            f"{given.origin} is for one model, but {served}; name only that MODEL, or put "
            f"`{name}` in its entry of `models` in a --config file"
            for name in own.OF_ONE_MODEL
            if (given := self.chosen.get(name))
            and not (name == "draft" and given.value in ("auto", "none"))
        ]
        problems += (
            f"{given.origin} is for one model, but {served}; run a server for each model"
            for name in ("replicas", "ray-address", "tensor-parallel-size")
            if (given := self.chosen.get(name))
            and not (name == "tensor-parallel-size" and given.value == 1)
        )
        if problems:
            raise SettingsError(problems)

    def _config(self) -> Config:
        adapters = [LoraAdapter(**each) for each in self.get("lora") or ()]
        if self.get("lora-init-without-apply"):
            adapters = [replace(each, scale=0.0) for each in adapters]
        adapters += (LoraAdapter(**each) for each in self.get("lora-modules") or ())
        sampling = self._values(own.REQUEST_DEFAULTS)
        # Only the peers' flags set these, and the two template variables.
        for name in ("repeat_last_n", "samplers", "seed", *LLAMA_CPP_FIELDS):
            if (value := self.get(name.replace("_", "-"))) is not None:
                sampling[name] = value
        variables = effort_arguments(self.get("reasoning-effort"))
        if "enable-thinking" in self.chosen:
            variables["enable_thinking"] = self.get("enable-thinking")
        return self._built(
            Config,
            adapters=tuple(adapters),
            controls=self._built(PlannerControls),
            chat_template_kwargs=variables | (self.get("chat-template-kwargs") or {}) or None,
            sampling_defaults=sampling,
            sampling_fallbacks=self.get("sampling-fallbacks") or {},
            max_tokens_if_unlimited=self.get("max-tokens-if-unlimited"),
            seed_of_seeds=self.get("seed-of-seeds"),
        )

    def server(self) -> ServerSettings:
        return self._built(ServerSettings)

    def replicas(self) -> int | None:
        """Return the number of replicas, or None for a server without Ray."""
        if (count := self.get("replicas")) is not None:
            check_count("--replicas", count, 1, MAX_REPLICAS)
        address = self.get("ray-address")
        if address and not re.fullmatch(r"auto|[^/]+:\d+", address):  # ray:// cannot stream.
            raise ConfigError("--ray-address takes HOST:PORT or auto, on a node of that cluster")
        if count or address:
            refuse_a_numbered_gpu(config := self.configs()[0])
            if config.tensor_parallel_size > 1:
                raise ConfigError(
                    "a replica on Ray has one GPU, so --tensor-parallel-size must be 1; "
                    "for copies of a split model, run several servers"
                )
        return count or (1 if address else None)

    def exports(self) -> dict[str, str]:
        return {name[1:]: each.value for name, each in self.chosen.items() if name[0] == "$"}

    def notices(self) -> list[str]:
        origins = defaultdict(list)
        for origin, reason in self.without_effect.items():
            origins[reason].append(origin)
        lines = [f"No effect: {', '.join(names)} ({reason})" for reason, names in origins.items()]
        return [*self.warnings, *lines]

    def report(self) -> Mapping[str, Any]:
        """Describe the settings for --dry-run. A None is chosen automatically, or is off."""
        entries = {
            name: {"value": s.default, "from": "default"} for name, s in own.SETTINGS.items()
        }
        entries |= _described(self.chosen)
        del entries["dry-run"]
        report: dict[str, Any] = {"settings": entries, "without_effect": self.without_effect}
        if self.entries:
            report["models"] = {
                config.name: _described(
                    {k: given for k, given in each.chosen.items() if given != self.chosen.get(k)}
                )
                for config, each in zip(self.configs(), self.entries, strict=True)
            }
            if "models" in self.chosen:
                entries["models"]["value"] = list(report["models"])
        return report

    def _choose(self, name: str, chosen: Given) -> None:
        if isinstance(chosen.value, Fallback):
            if name not in self.chosen or self.chosen[name].rank < chosen.rank:
                self.chosen[name] = chosen._replace(value=chosen.value.value)
        elif isinstance(chosen.value, More):
            self.chosen[name] = chosen._replace(value=(self.get(name) or []) + chosen.value.values)
        elif chosen.value is None:
            self.chosen.pop(name, None)
        else:
            self.chosen[name] = chosen

    def _values(self, settings: Iterable[own.Setting]) -> dict[str, Any]:
        return {each.field: self.get(each.name) for each in settings if each.name in self.chosen}

    def _built(self, kind: Callable[..., Built], **more: Any) -> Built:
        names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
        try:
            return kind(**self._values(s for s in own.SETTINGS.values() if s.field in names) | more)
        except ConfigError as error:
            raise ConfigError(f"{error}{self._blame(str(error))}") from None

    def _blame(self, message: str) -> str:
        """Say where the setting that begins an error came from, unless it was its own flag."""
        subject = re.sub(r"^--| .*", "", message, flags=re.DOTALL)
        for name, setting in own.SETTINGS.items():
            origin = self.chosen[name].origin if name in self.chosen else None
            if subject in (name, setting.field) and origin not in (None, f"--{name}"):
                return f" (from {origin})"
        return ""


def _described(chosen: Mapping[str, Given]) -> dict[str, dict[str, Any]]:
    return {
        name: {"value": "(hidden)" if flag.secret else value, "from": origin}
        for name, (flag, value, origin, _) in chosen.items()
    }


def _names_of(config: Config) -> list[str]:
    names = dict.fromkeys(config.served_model_names or [config.model])
    return [*names, *(each.name for each in config.adapters if each.name)]


def _disagreements_in_the_file(choices: Iterable[tuple[str, Given]]) -> Iterator[str]:
    """Find keys that give one setting different values, as `temp` and `temperature` might."""
    firsts: dict[str, Given] = {}
    for name, chosen in choices:
        if chosen.rank == _RANK_OF_THE_FILE and not isinstance(chosen.value, Fallback | More):
            first = firsts.setdefault(name, chosen)
            if first.value != chosen.value:
                yield f"{first.origin} and {chosen.origin} disagree; remove one of them"
