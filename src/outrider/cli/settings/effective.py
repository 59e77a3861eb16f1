"""Decides which value of each setting applies, and builds the `Config` from them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from outrider.api.config import Config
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
    """Holds each setting's winning value by our flag's name, or by `$NAME` if it is exported."""

    chosen: dict[str, Given] = field(default_factory=dict)
    without_effect: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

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

    def config(self) -> Config:
        if not self.get("model"):
            raise ConfigError(
                "no model is named; give a Hugging Face id, a folder or a GGUF file as MODEL"
            )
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
            refuse_a_numbered_gpu(config := self.config())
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
        for name, (flag, value, origin, _) in self.chosen.items():
            entries[name] = {"value": "(hidden)" if flag.secret else value, "from": origin}
        del entries["dry-run"]
        return {"settings": entries, "without_effect": self.without_effect}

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


def _disagreements_in_the_file(choices: Iterable[tuple[str, Given]]) -> Iterator[str]:
    """Find keys that give one setting different values, as `temp` and `temperature` might."""
    firsts: dict[str, Given] = {}
    for name, chosen in choices:
        if chosen.rank == _RANK_OF_THE_FILE and not isinstance(chosen.value, Fallback | More):
            first = firsts.setdefault(name, chosen)
            if first.value != chosen.value:
                yield f"{first.origin} and {chosen.origin} disagree; remove one of them"
