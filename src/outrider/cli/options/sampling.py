"""The sampling flags of the commands that write their own requests."""

import argparse
import logging
from dataclasses import fields

from outrider.cli.settings.kinds import WHOLE
from outrider.cli.settings.own import SETTINGS
from outrider.core.params import SamplingParams

logger = logging.getLogger(__name__)


def add_sampling_options(parser: argparse.ArgumentParser, max_tokens: int | None) -> None:
    add = parser.add_argument_group("sampling").add_argument
    limit = f"the longest reply (default: {max_tokens or 'the rest of the context'})"
    add("--max-tokens", type=int, metavar="N", default=max_tokens, help=limit)
    add("--temperature", type=float, metavar="T", default=0.0, help="default: 0, which is greedy")
    for name in ("top-k", "top-p", "min-p", "repetition-penalty"):
        alike = SETTINGS[name]  # the server's default for its requests
        add(
            f"--{name}",
            type=int if alike.kind is WHOLE else float,
            metavar=alike.metavar,
            help=alike.help,
        )
    add("--seed", type=int, metavar="N", help="fixes a sampled reply")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")


def params_from(arguments: argparse.Namespace) -> SamplingParams:
    if not arguments.temperature and (arguments.top_k or arguments.top_p or arguments.min_p):
        logger.warning("--top-k, --top-p and --min-p change nothing without a --temperature")
    given = {each.name: getattr(arguments, each.name, None) for each in fields(SamplingParams)}
    return SamplingParams(**{name: value for name, value in given.items() if value is not None})
