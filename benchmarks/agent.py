"""Replays a coding agent's growing conversation, and times all of it.

    python benchmarks/agent.py --against llama.cpp=http://127.0.0.1:8080

Each server's own greedy replies go into its next prompt. A round begins with words of its own, so
no cache has seen it.
"""

import argparse
import sys
import time
import tomllib
import uuid
from pathlib import Path
from typing import NamedTuple

from child_server import child_server

from outrider.api.errors import OutriderError
from outrider.bench.endpoint import Endpoint
from outrider.bench.figures import Figure
from outrider.bench.layout import table

SESSION = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
OURS, PLAIN = "Outrider", "Outrider, plain"


class Turn(NamedTuple):
    text: str
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


def converse(endpoint: Endpoint, opening: str, fields: dict[str, object]) -> list[Turn]:
    messages, turns = [{"role": "system", "content": f"{opening}\n{SESSION['system']}"}], []
    fields = fields | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    fields["cache_salt"] = uuid.uuid4().hex
    for turn in SESSION["turns"]:
        messages.append({"role": "user", "content": turn["text"]})
        body = fields | {"messages": messages, "max_tokens": turn["max_tokens"]}
        started = time.perf_counter()
        events = list(endpoint.events("chat/completions", body))
        seconds = time.perf_counter() - started
        text = "".join(c["delta"].get("content") or "" for e in events for c in e["choices"])
        if not (usage := events[-1].get("usage") if events else None):
            raise endpoint.failure("sent no usage")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        turns.append(
            Turn(text, seconds, usage["prompt_tokens"], cached, usage["completion_tokens"])
        )
        messages.append({"role": "assistant", "content": text})
    return turns


def by_turn(turns: list[Turn]) -> list[str]:
    lines, known = [["Turn", "Prompt", "New", "Computed", "Reply", "Seconds"]], 0
    for number, turn in enumerate(turns, start=1):
        new, computed = turn.prompt_tokens - known, turn.prompt_tokens - turn.cached_tokens
        counts = number, turn.prompt_tokens, new, computed, turn.reply_tokens
        lines.append([*map(str, counts), f"{turn.seconds:.1f}"])
        known = turn.prompt_tokens + turn.reply_tokens - 1  # a reply's last token is never run
    return table(lines)


def by_server(rounds: dict[str, list[list[Turn]]]) -> list[str]:
    seconds = {name: [sum(t.seconds for t in run) for run in runs] for name, runs in rounds.items()}
    lines = [["Server", "Computed", "Replies", "Seconds", "Outrider's gain"]]
    for name, runs in rounds.items():
        computed = Figure.of(sum(t.prompt_tokens - t.cached_tokens for t in run) for run in runs)
        replies = Figure.of(sum(turn.reply_tokens for turn in run) for run in runs)
        gain = Figure.of_ratios(seconds[name], seconds[OURS])
        times = f"{Figure.of(seconds[name]):.1f}", f"{gain:.2f}"
        lines.append([name, f"{computed:.0f}", f"{replies:.0f}", *times])
    return table(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--draft", default="auto", help="default: %(default)s")
    add("--against", action="append", default=[], metavar="NAME=URL", help="may be repeated")
    add("--rounds", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not all("=" in each for each in arguments.against):
        parser.error("--rounds must be at least 1, and --against is NAME=URL")
    try:
        peers = {k: (Endpoint(url), {}) for k, url in (a.split("=", 1) for a in arguments.against)}
        with child_server(arguments.model, "--draft", arguments.draft) as server:
            ours = Endpoint(server.url)
            servers = {OURS: (ours, {}), PLAIN: (ours, {"speculation": "off"})} | peers
            rounds: dict[str, list[list[Turn]]] = {name: [] for name in servers}
            for _ in range(arguments.rounds):
                opening = f"Session {uuid.uuid4().int % 10**6}."
                for name, (endpoint, fields) in servers.items():
                    rounds[name].append(converse(endpoint, opening, fields))
    except OutriderError as error:
        sys.exit(f"error: {error}")
    print("\n".join([*by_turn(rounds[OURS][0]), "", *by_server(rounds)]))
    fast, plain = ([turn.text for run in rounds[name] for turn in run] for name in (OURS, PLAIN))
    if fast != plain:
        sys.exit("error: the speculative replies differ from the plain ones")


if __name__ == "__main__":
    main()
