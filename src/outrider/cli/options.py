"""Flags that several commands share."""

import argparse
import logging
from dataclasses import fields
from typing import Any, get_args

from outrider.core.config import Config, Quantization, SpeculationMode
from outrider.core.controls import CodeMode, DraftLengths, PlannerControls
from outrider.core.params import SamplingParams

logger = logging.getLogger(__name__)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a folder or a GGUF file")
    add = parser.add_argument_group("model options").add_argument
    add(
        "--draft",
        metavar="MODEL",
        help="a smaller model with the same vocabulary, or an EAGLE-3, DFlash or DFlash2 head; "
        "auto picks a known model, and none leaves out a model's own MTP layer",
    )
    add(
        "--speculation",
        choices=get_args(SpeculationMode),
        help="verify the drafts that pay (auto, the default), all of them (fixed) or none (off)",
    )
    add(
        "--max-draft-tokens",
        type=int,
        metavar="N",
        help="the most drafts for a request in one step "
        "(default: 15; when fixed, a head's own number or else 4)",
    )
    add(
        "--no-lookup",
        dest="lookup",
        action="store_false",
        help="do not draft by copying from earlier text",
    )
    add(
        "--no-reply-memory",
        dest="reply_memory",
        action="store_false",
        help="do not draft by copying from earlier replies",
    )
    add(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="compute every prompt in full, even where it begins like an earlier one",
    )
    add(
        "--drafter",
        dest="drafters",
        action="append",
        metavar="MODULE:CLASS",
        help="a drafter of your own; may be repeated",
    )
    add("--strict-drafters", action="store_true", help="fail a request when a drafter fails")
    add(
        "--quantization",
        type=str.lower,
        choices=get_args(Quantization),
        help="what float weights become (default: q8_0; a GGUF file runs as stored)",
    )
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add(
        "--max-model-len",
        type=int,
        metavar="N",
        help="the longest prompt plus reply, in tokens (default: the longest that fits)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's own")
    add(
        "--instruction-set",
        metavar="NAME",
        help="avx512-vnni, avx-vnni, avx2, neon-dotprod or portable "
        "(default: the fastest that runs here, apart from the untested avx-vnni)",
    )
    _add_planner_controls(parser)


def _add_planner_controls(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("planner controls, none of which is needed").add_argument
    add("--step-costs", metavar="TABLE", help="rows:ms in place of measuring, like 2:29.7,3:33.1")
    add(
        "--expert-costs",
        metavar="BASE,E,U",
        help="starting ms for a step, for each expert touched and for each row, like 27,0.6,0.5",
    )
    add(
        "--draft-schedule",
        dest="schedule",
        metavar="RANGES",
        help="the most drafts by batch size, like 1:7,2-4:5 or [[1,1,7],[2,4,5]]",
    )
    add(
        "--draft-lengths",
        dest="lengths",
        choices=get_args(DraftLengths),
        help="a length for each request (the default), or one for the batch",
    )
    add(
        "--code-mode",
        choices=get_args(CodeMode),
        help="separate rates for code: by request (the default), when the batch agrees, or never",
    )
    add("--min-survival", type=float, metavar="X", help="never verify a draft less likely than X")
    add(
        "--explore-every",
        type=int,
        metavar="N",
        help="leave every Nth step uncut, or none for 0 (default: about 1%% of the time)",
    )
    add("--length-file", metavar="FILE", help="may say 'force N', and change at any time")
    add("--cut-file", metavar="FILE", help="may say 'tau X' or 'live N', and change at any time")
    add(
        "--plan-log",
        dest="log_file",
        metavar="FILE",
        help="append predictions and outcomes as JSON lines",
    )


def add_sampling_options(parser: argparse.ArgumentParser, max_tokens: int | None) -> None:
    add = parser.add_argument_group("sampling options").add_argument
    limit = f"the longest reply (default: {max_tokens or 'the rest of the context'})"
    add("--max-tokens", type=int, metavar="N", default=max_tokens, help=limit)
    add("--temperature", type=float, metavar="T", default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    add("--min-p", type=float, metavar="P", help="drop tokens below P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeats")
    add("--seed", type=int, metavar="N", help="fixes a sampled reply")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")


def config_from(arguments: argparse.Namespace) -> Config:
    controls = given_flags(arguments, {field.name for field in fields(PlannerControls)})
    return Config(
        controls=PlannerControls(**controls),
        **given_flags(arguments, {field.name for field in fields(Config)}),
    )


def params_from(arguments: argparse.Namespace) -> SamplingParams:
    if not arguments.temperature and (arguments.top_k or arguments.top_p or arguments.min_p):
        logger.warning("--top-k, --top-p and --min-p change nothing without a --temperature")
    names = {field.name for field in fields(SamplingParams)} - {"speculation"}
    return SamplingParams(**given_flags(arguments, names))


def given_flags(arguments: argparse.Namespace, names: set[str]) -> dict[str, Any]:
    """Flags that were left out are left out here too, so that the defaults apply."""
    flags = vars(arguments).items()
    return {name: value for name, value in flags if name in names and value is not None}
