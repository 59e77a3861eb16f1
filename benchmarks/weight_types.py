"""Compares the speed of several quantizations of a model, over HTTP.

    python benchmarks/weight_types.py --models FIRST SECOND --threads 2

Each has a server of its own. They answer in turn, so that all meet the same noise, and with
speculation off, so that the text does not matter. Ratios are to the first model in the same round.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack

from child_server import child_server
from lora import PROMPT, RATES

from outrider.api.errors import OutriderError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    flags = "--threads", arguments.threads, "--max-model-len", 1024, "--speculation", "off"
    body = {"prompt": PROMPT, "n_predict": arguments.tokens, "temperature": 0, "ignore_eos": True}
    body |= {"cache_prompt": False}
    with ExitStack() as stack:
        servers = [stack.enter_context(child_server(model, *flags)) for model in arguments.models]
        _warm_up, *rounds = (
            [server.answer("/completion", body)["timings"] for server in servers]
            for _ in range(1 + arguments.rounds)
        )
    for number, model in enumerate(arguments.models):
        for name, field in RATES.items():
            rate = statistics.median(each[number][field] for each in rounds)
            ratios = sorted(each[number][field] / each[0][field] for each in rounds)
            print(
                f"{model}, {name}: {rate:.1f} tokens/s, {statistics.median(ratios):.2f} times the "
                f"first (rounds from {ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


if __name__ == "__main__":
    try:
        main()
    except OutriderError as error:
        sys.exit(f"error: {error}")
