"""Turns a command line into a command's arguments and its settings."""

import argparse
from collections.abc import Mapping, Sequence

from outrider.api.errors import ConfigError
from outrider.api.suggestions import did_you_mean
from outrider.cli import sources
from outrider.cli.options.help import COMMANDS
from outrider.cli.options.parser import FULL_HELP, build_parser
from outrider.cli.settings import own
from outrider.cli.settings.command_line import scan
from outrider.cli.settings.flag import Given

# These take the same flags, so a deployment is checked and prepared with those that it serves with.
_LIKE_SERVE = ("serve", "inspect", "prepare")


def parse(
    words: Sequence[str], environment: Mapping[str, str], image_port: int | None = None
) -> argparse.Namespace:
    """Parse the words. For a command that takes a model, the result also has `settings`."""
    command, *rest = words or ["--help"]
    if command not in (known := [*COMMANDS, "-h", "--help", "--version"]):
        name = command.partition("=")[0]
        build_parser().error(f"{name!r} is not a command{did_you_mean(name, known)}")
    if command not in COMMANDS or command == "cache":
        return build_parser().parse_args([command, *rest])
    # If no source names the model, it may have been taken for a value, as in `--api-key KEY MODEL`.
    for awaits_model in (False, True):
        arguments, flags = _split(command, rest, awaits_model)
        arguments.settings = sources.gather(flags, environment, image_port, command in _LIKE_SERVE)
        if model := arguments.settings.chosen.get("model"):
            break
    if awaits_model:
        return arguments
    if not (arguments.model or model.origin.startswith("-")) and _may_hide_a_model(rest):
        raise ConfigError(
            "the second word after --api-key could be a key or MODEL; "
            "separate keys with commas, or put MODEL first"
        )
    if arguments.model and model.value != arguments.model:
        raise ConfigError(f"{model.origin} already names the model; remove {arguments.model!r}")
    return arguments


def _split(
    command: str, words: Sequence[str], awaits_model: bool
) -> tuple[argparse.Namespace, list[Given]]:
    """Separate the command's own arguments, which argparse reads, from the settings."""
    like_serve = command in _LIKE_SERVE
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
    if arguments.model:
        flags.insert(0, Given(own.FLAGS["model"], arguments.model, "MODEL"))
    return arguments, flags


def _may_hide_a_model(words: Sequence[str]) -> bool:
    """Tell whether MODEL may have been read as an API key, which anyone could then guess."""

    def keys(awaits_model: bool) -> list[object]:
        flags, _ = scan(words, sources.ALL_FLAGS, awaits_model)
        return [each.value for each in flags if each.flag is own.FLAGS["api-key"]]

    return keys(awaits_model=True) != keys(awaits_model=False)
