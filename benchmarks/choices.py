"""Times one request for four choices against four plain, uncached requests in a row.

    python benchmarks/choices.py --text README.md

Each round's prompt is another stretch of the text, which no cache has seen.
"""

import argparse
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from child_server import ChildServer, child_server

from outrider.api.errors import ConfigError, OutriderError
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.system.files import read_text

CHOICES = 4


def measure(server: ChildServer, prompts: list[list[int]], reply_tokens: int) -> list[str]:
    def timed(prompt: list[int], **fields: object) -> tuple[float, Any]:
        body = {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True, "seed": 1}
        body |= {"temperature": 0.7, "cache_salt": uuid.uuid4().hex}
        started = time.perf_counter()
        reply = server.answer("/v1/completions", body | fields)
        return time.perf_counter() - started, reply

    timed(prompts[0][:8])
    lines = [["Round", "In a row, s", "n=4 plain, s", "n=4, s", "Drafts kept", "Same text"]]
    ratios = []
    for number, prompt in enumerate(prompts, start=1):
        in_a_row = sum(timed(prompt, speculation="off", seed=s)[0] for s in range(CHOICES))
        plain_seconds, plain = timed(prompt, n=CHOICES, speculation="off")
        seconds, fast = timed(prompt, n=CHOICES)
        ratios.append(in_a_row / seconds)
        times = (f"{each:.1f}" for each in (in_a_row, plain_seconds, seconds))
        same = "yes" if fast["choices"] == plain["choices"] else "NO"
        lines.append([str(number), *times, str(fast["timings"]["draft_n_accepted"]), same])
    return [*table(lines), f"n=4 finishes {Figure.of(ratios):.2f} times sooner"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a text file to take the prompts from")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--draft", default="auto", help="default: %(default)s")
    add("--prompt-tokens", type=int, default=500, help="default: %(default)s")
    add("--max-tokens", type=int, default=64, help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    length, needed = arguments.prompt_tokens, arguments.prompt_tokens * arguments.rounds
    if min(length, arguments.rounds) < 1:
        parser.error("--prompt-tokens and --rounds must be at least 1")
    try:
        text = read_text(arguments.text, ConfigError)
        with child_server(arguments.model, "--draft", arguments.draft) as server:
            tokens = server.answer("/tokenize", {"content": text})["tokens"]
            if len(tokens) < needed:
                raise ConfigError(f"{arguments.text} has {len(tokens)} tokens, not {needed}")
            prompts = [tokens[start : start + length] for start in range(0, needed, length)]
            print("\n".join(measure(server, prompts, arguments.max_tokens)))
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
