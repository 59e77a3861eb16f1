"""From a command's words to its arguments and settings."""

import argparse
from collections.abc import Sequence

from outrider.api.errors import ConfigError, did_you_mean
from outrider.cli.options.help import COMMANDS
from outrider.cli.options.parser import FULL_HELP, build_parser
from outrider.cli.settings import gathering, own
from outrider.cli.settings.command_line import scan
from outrider.cli.settings.flag import Given

# So that a deployment can be checked and prepared with the very arguments that it serves with.
_LIKE_SERVE = ("serve", "inspect", "prepare")


def parse(words: Sequence[str], around: gathering.Surroundings) -> argparse.Namespace:
    """Every command that takes a model gets its `settings`. No words at all ask for help."""
    command, *rest = words or ["--help"]
    if command not in (known := [*COMMANDS, "-h", "--help", "--version"]):
        name = command.partition("=")[0]
        build_parser().error(f"{name!r} is not a command{did_you_mean(name, known)}")
    if command not in COMMANDS or command == "cache":
        return build_parser().parse_args([command, *rest])
    arguments = _parse(command, rest, around, awaits_model=False)
    model = arguments.settings.chosen.get("model")
    if not model:  # so it may have been taken for a second value, as in `--api-key KEY MODEL`
        return _parse(command, rest, around, awaits_model=True)
    if not (arguments.model or model.origin.startswith("-")) and _may_hide_a_model(rest):
        raise ConfigError(
            "the second word after --api-key could be a key or MODEL; "
            "separate keys with commas, or put MODEL first"
        )
    if arguments.model and model.value != arguments.model:
        raise ConfigError(f"{model.origin} already names the model; remove {arguments.model!r}")
    return arguments


def _parse(
    command: str, words: Sequence[str], around: gathering.Surroundings, awaits_model: bool
) -> argparse.Namespace:
    like_serve = command in _LIKE_SERVE
    catalogue = gathering.ALL_FLAGS if like_serve else gathering.MODEL_FLAGS
    flags, rest = scan(words, catalogue, awaits_model)
    unknown = [*gathering.unknown_flags(rest)]
    if like_serve and unknown and not {"-h", "--help", FULL_HELP} & set(rest):
        # argparse would stop at the first of them. Any word after that may be its value.
        flags, rest = [*flags, *unknown], [word for word in rest[:1] if word[:1] != "-"]
    if command == "generate" and (named := [f for f in flags if f.flag is own.FLAGS["model"]]):
        rest.insert(0, named[-1].value)
    arguments = build_parser(FULL_HELP in rest).parse_args([command, *rest])
    if arguments.model:
        flags.insert(0, Given(own.FLAGS["model"], arguments.model, "MODEL"))
    arguments.settings = gathering.gather(flags, around, with_peers=like_serve)
    return arguments


def _may_hide_a_model(words: Sequence[str]) -> bool:
    """A model's name that was taken for a key would open the server."""

    def keys(awaits_model: bool) -> list[object]:
        flags, _ = scan(words, gathering.ALL_FLAGS, awaits_model)
        return [each.value for each in flags if each.flag is own.FLAGS["api-key"]]

    return keys(awaits_model=True) != keys(awaits_model=False)
