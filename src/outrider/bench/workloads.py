"""Reads the prompts of a benchmark: a user's JSON-lines files, or those built in."""

import json
import logging
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from outrider.api.errors import ConfigError
from outrider.frontend.chat.conversation import Message
from outrider.system.files import read_text

logger = logging.getLogger(__name__)

# Without these, a saved request would be another prompt, with another reply and another gain.
_UNMEASURED = ("tools", "functions", "response_format", "grammar", "suffix", "prediction")


@dataclass(frozen=True)
class Prompt:
    """Holds plain text or a conversation, and where it was found, for error messages."""

    content: str | list[Message]
    origin: str


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[Prompt]
    built_in: bool = False


def built_in_workloads(count: int) -> list[Workload]:
    source = resources.files(__package__).joinpath("built_in_prompts.toml").read_text("utf-8")
    return [
        Workload(name, [Prompt(text, f"built-in {name}") for text in texts[:count]], built_in=True)
        for name, texts in tomllib.loads(source).items()
    ]


def read_workloads(paths: Sequence[Path], count: int) -> list[Workload]:
    """Read `count` prompts from each file. Repeats are skipped, as caches would speed them up."""
    workloads, seen = [], set[str]()
    stems = [path.stem for path in paths]
    for path in paths:
        prompts, repeats = [], 0
        for prompt in read_prompts(path):
            if (key := _identity(prompt)) in seen:
                repeats += 1
                continue
            seen.add(key)
            prompts.append(prompt)
            if len(prompts) == count:
                break
        if not prompts:
            raise ConfigError(f"{path} holds {'only repeated' if repeats else 'no'} prompts")
        if repeats:
            logger.warning("%s: repeated prompts are left out (%d)", path, repeats)
        workloads.append(Workload(path.stem if stems.count(path.stem) == 1 else str(path), prompts))
    return workloads


def _identity(prompt: Prompt) -> str:
    match prompt.content:
        case str(text) | [{"role": "user", "content": str(text)}]:
            return json.dumps(text)
    return json.dumps(prompt.content, sort_keys=True)


def read_prompts(path: Path) -> Iterator[Prompt]:
    for number, line in enumerate(read_text(path, ConfigError).split("\n"), start=1):
        if line.strip():
            yield _parse(line, f"{path}, line {number}")


def _parse(line: str, origin: str) -> Prompt:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else "it is too large"
        rule = "the file must have one whole object on each line"
        raise ConfigError(f"{origin} is not JSON ({reason}); {rule}") from None
    if isinstance(entry, dict) and (found := [key for key in _UNMEASURED if entry.get(key)]):
        raise ConfigError(f'{origin} has "{found[0]}", which cannot be used here; remove it')
    match entry:
        case {"messages": [_, *_] as messages}:
            return Prompt(_instructions(entry) + messages, origin)
        case {"prompt": str(text)} if text.strip():
            system = _instructions(entry)
            return Prompt([*system, {"role": "user", "content": text}] if system else text, origin)
    raise ConfigError(f'{origin} must be an object with a list of "messages" or a text "prompt"')


def _instructions(entry: dict[str, Any]) -> list[Message]:
    return [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
