"""Defines the sampling flags of `generate`, `chat` and `bench`."""

import argparse
import logging
from dataclasses import fields, replace

from outrider.api.params import SamplingParams, given_fields
from outrider.api.sampling_settings import Settings
from outrider.cli.settings.kinds import WHOLE
from outrider.cli.settings.own import SETTINGS

logger = logging.getLogger(__name__)


def add_sampling_options(
    parser: argparse.ArgumentParser, max_tokens: int | None, model_first: bool = False
) -> None:
    """Add the flags. With `model_first`, the model's generation config beats their defaults."""
    add = parser.add_argument_group("sampling").add_argument
    own = {"max_tokens": max_tokens, "temperature": 0.0}
    parser.set_defaults(fallbacks=own, **({} if model_first else own))
    default = "default: the model's, or else" if model_first else "default:"
    limit = f"the most tokens to generate ({default} {max_tokens or 'the rest of the context'})"
    add("--max-tokens", type=int, metavar="N", help=limit)
    add("--temperature", type=float, metavar="T", help=f"{default} 0, which is greedy")
    for name in ("top-k", "top-p", "min-p", "repetition-penalty"):
        same = SETTINGS[name]  # `serve` has the same flag.
        number = int if same.kind is WHOLE else float
        add(f"--{name}", type=number, metavar=same.metavar, help=same.help)
    add("--seed", type=int, metavar="N", help="the random seed, for repeatable sampling")
    add("--stop", action="append", metavar="TEXT", help="stop before this text; may be repeated")


def params_from(arguments: argparse.Namespace) -> SamplingParams:
    given = {each.name: getattr(arguments, each.name, None) for each in fields(SamplingParams)}
    return SamplingParams(**{name: value for name, value in given.items() if value is not None})


def with_fallbacks(
    params: SamplingParams, arguments: argparse.Namespace, defaults: Settings
) -> SamplingParams:
    """Add the command's own defaults, where neither a flag nor the model's `defaults` say."""
    known = {**defaults, **given_fields(params)}
    fallbacks = {name: value for name, value in arguments.fallbacks.items() if name not in known}
    if not known.get("temperature") and (params.top_k > 0 or params.top_p < 1 or params.min_p):
        logger.warning("--top-k, --top-p and --min-p have no effect at --temperature 0")
    return replace(params, **fallbacks)
