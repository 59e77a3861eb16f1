"""The commands, and from their words to their arguments and settings."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from outrider.cli.bench import add_bench_options
from outrider.cli.cache import add_cache_options
from outrider.cli.options import add_sampling_options, describe_settings
from outrider.cli.settings import gathering, own
from outrider.cli.settings.command_line import scan
from outrider.cli.settings.flag import Given
from outrider.core.errors import ConfigError, did_you_mean

COMMANDS = {
    "serve": "Serve a model through the OpenAI API and others.",
    "generate": "Continue one prompt.",
    "chat": "Talk to a model in the terminal.",
    "bench": "Measure what speculation gains on this machine.",
    "inspect": "Say what a model is and whether it can run here, without its weights.",
    "prepare": "Download, compile and pack, so that a later start is quick and offline.",
    "cache": "Show or free the disk that packed weights and compiled kernels take.",
}
# So that a deployment can be checked and prepared with the very arguments that it serves with.
_LIKE_SERVE = ("serve", "inspect", "prepare")


def parse(words: Sequence[str], around: gathering.Surroundings) -> argparse.Namespace:
    """Every command that takes a model gets its `settings`."""
    command, rest = next(iter(words), None), words[1:]
    if command not in COMMANDS or command == "cache":
        return _parser().parse_args(words)
    arguments = _parse(command, rest, around, awaits_model=False)
    model = arguments.settings.chosen.get("model")
    if not model:  # so it may have been taken for a second value, as in `--api-key KEY MODEL`
        return _parse(command, rest, around, awaits_model=True)
    if not (arguments.model or model.origin.startswith("-")) and _may_hide_a_model(rest):
        raise ConfigError(
            "the second word after --api-key could be a key or MODEL; "
            "put commas between keys, or MODEL first"
        )
    if arguments.model and model.value != arguments.model:
        raise ConfigError(f"{model.origin} names the model, so {arguments.model!r} has no place")
    return arguments


def _parse(
    command: str, words: Sequence[str], around: gathering.Surroundings, awaits_model: bool
) -> argparse.Namespace:
    like_serve = command in _LIKE_SERVE
    catalogue = gathering.ALL_FLAGS if like_serve else gathering.MODEL_FLAGS
    flags, rest = scan(words, catalogue, awaits_model)
    if like_serve and not {"-h", "--help"} & set(rest):
        gathering.refuse_unknown_flags(rest)
    if command == "generate" and (named := [f for f in flags if f.flag is own.FLAGS["model"]]):
        rest.insert(0, named[-1].value)
    arguments = _parser().parse_args([command, *rest])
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


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command refuses what it does not know, since only it can suggest what was meant."""
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flags = re.findall(r"--[a-z-]+", self.format_help())
            name = unknown[0].partition("=")[0]
            self.error(f"unrecognized argument {name!r}{did_you_mean(name, flags)}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="outrider",
        description="Speculative decoding: the same output as plain decoding, sooner.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"outrider {version('outrider')}")
    add = parser.add_subparsers(dest="command", required=True, metavar="COMMAND").add_parser
    commands = {
        name: add(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }
    add_cache_options(commands.pop("cache"))
    for name, command in commands.items():
        count = None if name == "generate" else "?"  # before a PROMPT it cannot be left out
        what = "a hub id, a folder or a GGUF file"
        command.add_argument("model", nargs=count, metavar="MODEL", help=what)
        describe_settings(command, own.MODEL_GROUPS)
        if name in _LIKE_SERVE:
            command.epilog = "The flags and variables of vLLM and llama.cpp are understood too."

    describe_settings(commands["serve"], own.SERVER_GROUPS)
    generate, chat = commands["generate"], commands["chat"]
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    add_sampling_options(generate, max_tokens=256)
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    efforts = "none, low, medium or high (default: as the chat template has it)"
    chat.add_argument("--reasoning-effort", metavar="LEVEL", help=efforts)
    add_sampling_options(chat, max_tokens=None)
    add_bench_options(commands["bench"])
    return parser
