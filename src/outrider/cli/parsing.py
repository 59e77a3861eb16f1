"""Turns a command line into a command's arguments and its settings."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence

from outrider.api.errors import ConfigError
from outrider.api.suggestions import did_you_mean
from outrider.cli import sources
from outrider.cli.options.help import COMMANDS, LIKE_SERVE, WITHOUT_SETTINGS
from outrider.cli.options.parser import FULL_HELP, build_parser
from outrider.cli.settings import own
from outrider.cli.settings.command_line import scan
from outrider.cli.settings.flag import Given
from outrider.cli.settings.kinds import TRUTHS

# No key has both a slash and a dash, since those belong to different kinds of base64.
_LIKE_A_MODEL = re.compile(r".*\.gguf|(?=.*/).*[-.].*|[\w.-]+:[\w.-]{1,15}", re.IGNORECASE)
_KEY_OR_MODEL = (
    "the second word after --api-key could be a key or MODEL; "
    "separate keys with commas, or put MODEL first"
)


def parse(
    words: Sequence[str], environment: Mapping[str, str], image_port: int | None = None
) -> argparse.Namespace:
    """Parse the words. For a command that takes a model, the result also has `settings`."""
    command, *rest = words or ["--help"]
    if command not in (known := [*COMMANDS, "-h", "--help", "--version"]):
        name = command.partition("=")[0]
        build_parser().error(f"{name!r} is not a command{did_you_mean(name, known)}")
    if command not in COMMANDS or command in WITHOUT_SETTINGS:
        return build_parser().parse_args([command, *rest])
    # If no source names the model, it may have been taken for a value, as in `--api-key KEY MODEL`.
    for awaits_model in (False, True):
        arguments, flags = _split(command, rest, awaits_model)
        arguments.settings = sources.gather(flags, environment, image_port, command in LIKE_SERVE)
        chosen = arguments.settings.chosen
        if model := chosen.get("model") or chosen.get("models"):
            break
    operands = arguments.models
    if awaits_model:
        if len(operands) > 1 and _may_hide_a_model(rest):
            raise ConfigError(_KEY_OR_MODEL)
        return arguments
    is_on_the_line = operands or model.origin.startswith("-")
    if (not is_on_the_line and _may_hide_a_model(rest)) or _has_a_model_among_keys(rest):
        raise ConfigError(_KEY_OR_MODEL)
    if operands and model.value not in (operands, operands[0]):
        raise ConfigError(f"{model.origin} already names the model; remove {operands[0]!r}")
    return arguments


def _split(
    command: str, words: Sequence[str], awaits_model: bool
) -> tuple[argparse.Namespace, list[Given]]:
    """Separate the command's own arguments, which argparse reads, from the settings."""
    like_serve = command in LIKE_SERVE
    table = sources.ALL_FLAGS if like_serve else sources.MODEL_FLAGS
    flags, rest = scan(words, table, awaits_model)
    unknown = [*sources.unknown_flags(rest)]
    if like_serve and unknown and not {"-h", "--help", FULL_HELP} & set(rest):
        # argparse would stop at the first of them. Any word after that may be its value.
        flags, rest = [*flags, *unknown], [word for word in rest[:1] if word[:1] != "-"]
    if command in ("generate", "chat"):  # Their next operand must not be taken for the model.
        named = [each.value for each in flags if each.flag is own.FLAGS["model"]][-1:]
        # An operand in front of --model, or equal to it, is meant as the model all the same.
        is_twice = command == "chat" and rest and rest[0] in (words[0], *named)
        rest[:0] = [] if is_twice and rest[0][:1] != "-" else named
    arguments = build_parser(FULL_HELP in rest).parse_args([command, *rest])
    operands = arguments.model if like_serve else [arguments.model]
    arguments.models = operands = [each for each in operands if each]
    for stray in (each for each in operands[1:] if re.fullmatch(r"[\d.]+", each) or each in TRUTHS):
        raise ConfigError(f"unrecognized argument {stray!r}; the flag before it takes no more")
    if len(operands) > 1:
        flags.insert(0, Given(own.FLAGS["models"], operands, "MODEL"))
    elif operands:
        flags.insert(0, Given(own.FLAGS["model"], operands[0], "MODEL"))
    return arguments, flags


def _may_hide_a_model(words: Sequence[str]) -> bool:
    """Tell whether MODEL may have been read as an API key, which anyone could then guess."""

    def keys(awaits_model: bool) -> list[object]:
        flags, _ = scan(words, sources.ALL_FLAGS, awaits_model)
        return [each.value for each in flags if each.flag is own.FLAGS["api-key"]]

    return keys(awaits_model=True) != keys(awaits_model=False)


def _has_a_model_among_keys(words: Sequence[str]) -> bool:
    """Find the B of `A --api-key KEY B`. Keys that stand between commas are meant as keys."""
    flags, _ = scan(words, sources.ALL_FLAGS)
    later = {key for each in flags if each.flag is own.FLAGS["api-key"] for key in each.value[1:]}
    return any(_LIKE_A_MODEL.fullmatch(key) or os.path.exists(key) for key in later & {*words})  # noqa: PTH110
