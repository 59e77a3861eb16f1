"""The settings that hold, each with where it came from, and the objects that they make."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from outrider.api.config import Config
from outrider.api.controls import PlannerControls
from outrider.api.errors import ConfigError, check_count
from outrider.cli.settings import own
from outrider.cli.settings.flag import (
    Fallback,
    Given,
    More,
    NoEffect,
    OfTheDraft,
    Refusal,
    SettingsError,
)
from outrider.cluster.placement import MAX_REPLICAS, refuse_a_numbered_gpu
from outrider.server.settings import ServerSettings

Built = TypeVar("Built")

_HIDDEN = "(hidden)"
_RANK_OF_THE_FILE = 0


class Chosen(NamedTuple):
    value: Any
    origin: str
    secret: bool
    rank: int


@dataclass
class Settings:
    """`chosen` is by our flag's name. Peers' flags set a few more, and variables as `$NAME`."""

    chosen: dict[str, Chosen] = field(default_factory=dict)
    without_effect: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, givens: Sequence[Given]) -> "Settings":
        """A later one wins."""
        settings, others = cls(), {given.flag.spellings[0]: given.value for given in givens}
        choices, problems = list[tuple[str, Chosen]](), list[str]()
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
                        choices.append((name, Chosen(each, origin, flag.secret, rank)))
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
        of_peers = {
            name.replace("-", "_"): self.get(name)
            for name in ("repeat-last-n", "samplers", "seed")
            if name in self.chosen
        }
        return self._built(
            Config,
            controls=self._built(PlannerControls),
            sampling_defaults=self._values(own.REQUEST_DEFAULTS) | of_peers,
            sampling_fallbacks=self.get("sampling-fallbacks") or {},
            max_tokens_if_unlimited=self.get("max-tokens-if-unlimited"),
            seed_of_seeds=self.get("seed-of-seeds"),
        )

    def server(self) -> ServerSettings:
        return self._built(ServerSettings)

    def replicas(self) -> int | None:
        """None for a server without Ray."""
        if (count := self.get("replicas")) is not None:
            check_count("--replicas", count, 1, MAX_REPLICAS)
        address = self.get("ray-address")
        if address and not re.fullmatch(r"auto|[^/]+:\d+", address):  # ray:// cannot stream
            raise ConfigError("--ray-address takes HOST:PORT or auto, on a node of that cluster")
        if count or address:
            refuse_a_numbered_gpu(self.config())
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
        """For JSON. A null is chosen from the model and the machine, or is off."""
        entries = {
            name: {"value": setting.default, "from": "default"}
            for name, setting in own.SETTINGS.items()
            if name != "dry-run"
        }
        for name, (value, origin, secret, _) in self.chosen.items():
            if name != "dry-run":
                entries[name] = {"value": _HIDDEN if secret else value, "from": origin}
        return {"settings": entries, "without_effect": self.without_effect}

    def _choose(self, name: str, chosen: Chosen) -> None:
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
            return kind(
                **self._values(s for s in own.SETTINGS.values() if s.field in names), **more
            )
        except ConfigError as error:
            raise ConfigError(f"{error}{self._blame(str(error))}") from None

    def _blame(self, message: str) -> str:
        """Where the setting that a message begins with came from, unless that is plain."""
        subject = re.sub(r"^--| .*", "", message, flags=re.DOTALL)
        for name, setting in own.SETTINGS.items():
            origin = self.chosen[name].origin if name in self.chosen else None
            if subject in (name, setting.field) and origin not in (None, f"--{name}"):
                return f" (from {origin})"
        return ""


def _disagreements_in_the_file(choices: Iterable[tuple[str, Chosen]]) -> Iterator[str]:
    """Two keys may be names of one setting, as `temp` and `temperature` are."""
    firsts: dict[str, Chosen] = {}
    for name, chosen in choices:
        if chosen.rank == _RANK_OF_THE_FILE and not isinstance(chosen.value, Fallback | More):
            first = firsts.setdefault(name, chosen)
            if first.value != chosen.value:
                yield f"{first.origin} and {chosen.origin} disagree; remove one of them"
