"""Defines the flags of `outrider bench`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from outrider.cli.options.sampling import add_sampling_options

DEFAULT_COUNT = 10


@dataclasses.dataclass
class OtherServer:
    url: str
    model: str | None = None
    key_variable: str | None = None


class _SetOnLastServer(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if not namespace.against:
            parser.error(f"{flag} must follow the --against that it belongs to")
        setattr(namespace.against[-1], self.const, value)


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add(
        "--prompts",
        type=Path,
        action="append",
        metavar="FILE",
        help='JSON lines with "messages" or "prompt"; may be repeated (default: 20 built in)',
    )
    each = f"prompts from each workload (default: {DEFAULT_COUNT})"
    add("--count", type=int, metavar="N", help=each)
    add("--raw", action="store_true", help='continue each "prompt" without the chat template')
    add("--concurrency", type=int, default=1, metavar="N", help="run N requests at once")
    fixed = "also run these fixed draft lengths, and compare --speculation auto with the best"
    add("--fixed", type=lengths, default=[], metavar="N,N", help=fixed)
    add = parser.add_argument_group("other servers").add_argument
    add(
        "--against",
        type=OtherServer,
        action="append",
        metavar="URL",
        help="also measure this OpenAI-compatible server; may be repeated",
    )
    add(
        "--against-model",
        action=_SetOnLastServer,
        const="model",
        metavar="NAME",
        help="the model name for the preceding --against (default: from its /v1/models)",
    )
    add(
        "--against-key-env",
        action=_SetOnLastServer,
        const="key_variable",
        metavar="VARIABLE",
        help="the environment variable that holds the preceding server's API key",
    )
    add = parser.add_argument_group("output").add_argument
    add("--plot", type=Path, metavar="FILE.svg", help="also plot tokens/s in this file")
    add("--json", action="store_true", help="print JSON instead of text")
    add_sampling_options(parser, max_tokens=128)


def lengths(text: str) -> list[int]:
    """Read numbers between commas. argparse shows this function's name if that fails."""
    return sorted({int(entry) for entry in text.split(",")})
