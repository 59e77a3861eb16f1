"""Builds the argparse parser of all commands."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from outrider.api.errors import printable
from outrider.api.suggestions import did_you_mean
from outrider.cli.options.help import CACHE_ACTIONS, COMMANDS, LIKE_SERVE, OVERVIEW, CommandHelp
from outrider.cli.options.sampling import add_sampling_options
from outrider.cli.settings import own

BAD_USAGE = 2
FULL_HELP = "--help=all"  # As in vLLM.
BENCH_PROMPTS = 10
_UNUSED_DAYS = 30
_TRAINING_MINUTES = 30


@dataclass
class OtherServer:
    url: str
    model: str | None = None
    key_variable: str | None = None


class _SetOnLastServer(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if not namespace.against:
            parser.error(f"{flag} must follow the --against that it belongs to")
        setattr(namespace.against[-1], self.const, value)


class _CommandParser(argparse.ArgumentParser):
    def __init__(self, prog: str, page: CommandHelp, **options: Any) -> None:
        super().__init__(
            prog,
            usage=f"{prog} {page.operands}",
            description=f"{page.summary}\n\n{page.remarks}".strip(),
            epilog="\n  ".join(["examples:", *page.examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def add_commands(self, dest: str, pages: Mapping[str, CommandHelp]) -> dict[str, Any]:
        add = self.add_subparsers(
            title=f"{dest}s", prog=self.prog, dest=dest, required=True, metavar=dest.upper()
        ).add_parser
        return {name: add(name, help=page.summary, page=page) for name, page in pages.items()}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown words here, since only this command can suggest what was meant."""
        arguments, unknown = super().parse_known_args(args, namespace)
        # argparse fills both optional operands at once, even if a flag stands between them.
        if unknown and getattr(arguments, "question", "") is None:
            if unknown[0] == "--" and unknown[1:]:
                arguments.question, unknown = unknown[1], unknown[2:]
            elif unknown[0][:1] != "-":
                arguments.question = unknown.pop(0)
        if unknown:
            flags = [flag for action in self._actions for flag in action.option_strings]
            name = unknown[0].partition("=")[0]
            hint = did_you_mean(name, flags)
            if name[:1] != "-" and getattr(arguments, "question", None):
                hint = "; put the question in quotes"
            self.error(f"unrecognized argument {name!r}{hint}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"error: {printable(message)} (see {self.prog} --help)\n")


def build_parser(full_help: bool = False) -> argparse.ArgumentParser:
    """Build the parser. Its help shows the planner's flags only with `full_help`."""
    parser = _CommandParser("outrider", OVERVIEW)
    parser.add_argument("--version", action="version", version=f"outrider {version('outrider')}")
    commands = parser.add_commands("command", COMMANDS)
    _add_prune_options(commands.pop("cache").add_commands("action", CACHE_ACTIONS)["prune"])
    del commands["list"]
    _add_rm_options(commands.pop("rm"))
    for name, command in commands.items():
        # Before a PROMPT it cannot be left out.
        count = "*" if name in LIKE_SERVE else None if name == "generate" else "?"
        what = "a Hugging Face model id or URL, a folder, a GGUF file or Ollama's name:tag"
        command.add_argument("model", nargs=count, metavar="MODEL", help=what)
        more = "also show the flags that override the speculation planner"
        command.add_argument(FULL_HELP, action="help", dest="help", help=more)

    _add_generate_options(commands["generate"])
    _add_chat_options(commands["chat"])
    _add_bench_options(commands["bench"])
    _add_train_options(commands["train"])
    for name, command in commands.items():
        for title, group in (own.SERVE_GROUPS if name == "serve" else own.MODEL_GROUPS).items():
            is_rare = group is own.CONTROLS or (name == "train" and group is own.SPECULATION)
            if full_help or not is_rare:
                _describe_settings(command, title, group)
    return parser


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    add_sampling_options(parser, max_tokens=256, model_first=True)


def _add_chat_options(parser: argparse.ArgumentParser) -> None:
    question = "answer only this, after any text that is piped in, and exit"
    parser.add_argument("question", nargs="?", metavar="QUESTION", help=question)
    add = parser.add_argument_group("conversation").add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    efforts = "none, low, medium or high (default: the chat template's)"
    add("--reasoning-effort", metavar="LEVEL", help=efforts)
    add_sampling_options(parser, max_tokens=None, model_first=True)


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add(
        "--prompts",
        type=Path,
        action="append",
        metavar="FILE",
        help='JSON lines with "messages" or "prompt"; may be repeated (default: 20 built in)',
    )
    each = f"prompts from each workload (default: {BENCH_PROMPTS})"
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


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    minutes = "how long to take once the model is loaded (default: %(default)s)"
    add("--minutes", type=float, default=_TRAINING_MINUTES, metavar="N", help=minutes)
    add(
        "--prompts",
        type=Path,
        action="append",
        metavar="FILE",
        help='also answer these: JSON lines with "messages" or "prompt"; may be repeated',
    )
    add("--out", type=Path, metavar="FOLDER", help="also write the head here, for --draft FOLDER")


def lengths(text: str) -> list[int]:
    """Read numbers between commas. argparse shows this function's name if that fails."""
    return sorted({int(entry) for entry in text.split(",")})


def _add_rm_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from `outrider list`")
    parser.add_argument("-y", "--yes", action="store_true", help="delete without asking")


def _add_prune_options(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group().add_argument
    which(
        "model",
        nargs="?",
        metavar="MODEL",
        help="delete only this model's repacked weights and training text",
    )
    days = "delete what has been unused this long (default: %(default)s)"
    which("--unused-for", type=float, default=_UNUSED_DAYS, metavar="DAYS", help=days)
    which("--all", action="store_true", help="delete everything, training text included")


def _describe_settings(
    parser: argparse.ArgumentParser, title: str, settings: Sequence[own.Setting]
) -> None:
    """Add settings for --help alone: they leave the command line before argparse sees it."""
    add = parser.add_argument_group(title).add_argument
    for each in settings:
        if each.metavar:
            default = f" (default: {each.default})" if each.default else ""
            add(f"--{each.name}", dest="_", metavar=each.metavar, help=each.help + default)
        else:
            flag = f"--no-{each.name}" if each.default else f"--{each.name}"
            add(flag, dest="_", action="store_true", help=each.help)
