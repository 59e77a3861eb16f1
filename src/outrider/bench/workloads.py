"""The prompts of a benchmark: a user's JSON-lines file, or a few built in."""

import json
from dataclasses import dataclass
from pathlib import Path

from outrider.core.errors import ConfigError
from outrider.core.files import read_text
from outrider.text.chat_template import Message


@dataclass(frozen=True)
class Workload:
    name: str
    conversations: list[list[Message]]


def read_workload(path: Path, count: int) -> Workload:
    """The first `count` lines, each an object with `messages`."""
    conversations: list[list[Message]] = []
    for number, line in enumerate(read_text(path, ConfigError).split("\n"), start=1):
        if len(conversations) == count:
            break
        if line.strip():
            conversations.append(_messages(line, f"{path}, line {number}"))
    if not conversations:
        raise ConfigError(f"{path} holds no prompts")
    return Workload(path.stem, conversations)


def _messages(line: str, where: str) -> list[Message]:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} is not a whole JSON value: {error}") from None
    if not isinstance(entry, dict) or not isinstance(entry.get("messages"), list):
        raise ConfigError(f'{where} must be an object with a list of "messages"')
    return list(entry["messages"])


_QUESTIONS = (
    "Why do cities near the sea have milder winters than cities inland?",
    "Write a short letter asking a landlord to repair a leaking tap.",
    "I have eggs, rice and spinach. Suggest a dinner and tell me how to cook it.",
    "Explain the difference between a process and a thread to a new programmer.",
)
_CODE = '''def summarize_orders(orders, minimum):
    """Add up each customer's orders, leaving out the small ones."""
    totals = {}
    for order in orders:
        if order["amount"] < minimum:
            continue
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + order["amount"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
'''
_EDITS = ("Rename `totals` to `spent`.", "Give `minimum` a default of 10.", "Add type hints.")


def built_in_workloads(count: int) -> list[Workload]:
    edits = [f"```python\n{_CODE}```\n{edit} Reply with the whole function." for edit in _EDITS]
    return [
        Workload(name, [[{"role": "user", "content": text}] for text in texts[:count]])
        for name, texts in (("chat", list(_QUESTIONS)), ("edit", edits))
    ]
