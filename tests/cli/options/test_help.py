"""--help and --version."""

import re
import shlex
from importlib.metadata import version

import pytest

from outrider.cli.options.help import CACHE_ACTIONS, COMMANDS, OVERVIEW, WITHOUT_SETTINGS
from outrider.cli.parsing import parse
from outrider.cli.settings import own

PAGES = {
    "": OVERVIEW,
    **COMMANDS,
    **{f"cache {name}": each for name, each in CACHE_ACTIONS.items()},
}


@pytest.fixture
def exits(capsys):
    """Gives the status and all that was printed."""

    def run(line):
        with pytest.raises(SystemExit) as ending:
            parse(shlex.split(line), {})
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("command", PAGES)
def test_every_command_ends_its_help_with_examples_that_it_accepts(exits, command):
    status, text = exits(f"{command} --help")
    examples = re.findall(r"outrider ([^>#\n]*)", text.partition("\nexamples:\n")[2])
    assert (status, len(examples)) == (0, len(PAGES[command].examples))
    for example in (each for each in examples if "--help" not in each):
        assert example.startswith(command)
        arguments = parse(shlex.split(example), {})
        if arguments.command not in WITHOUT_SETTINGS:
            arguments.settings.check()


def test_no_words_at_all_list_the_commands(exits):
    status, text = exits("")
    assert (status, re.findall(r"^    ([a-z]+)  ", text, re.MULTILINE)) == (0, list(COMMANDS))


def test_every_setting_is_shown_once_and_as_the_switch_that_changes_it(exits):
    flags = re.findall(r"^  --(?!help)([a-z-]+)", exits("serve --help=all")[1], re.MULTILINE)
    assert [flag.removeprefix("no-") for flag in flags] == list(own.SETTINGS)
    assert {"no-page", "no-lookup", "log-requests"} < set(flags)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in WITHOUT_SETTINGS])
def test_only_the_full_help_shows_the_planners_flags(exits, command):
    everyday, full = (exits(f"{command} {flag}")[1] for flag in ("--help", "--help=all"))
    for setting in own.CONTROLS:
        assert (f"--{setting.name}" in everyday, f"--{setting.name}" in full) == (False, True)
    assert "--help=all" in everyday


def test_the_version_is_the_installed_one(exits):
    assert exits("--version") == (0, f"outrider {version('outrider')}\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("srve m", "'srve' is not a command; did you mean serve?"),
        ("--verison", "did you mean --version?"),
        ("--api-key=hunter2 serve", "'--api-key' is not a command"),
        ("chat m --sytem x", "did you mean --system?"),
        ("cache prune --al", "did you mean --all?"),
    ],
)
def test_a_slip_gets_one_line_with_the_nearest_name(exits, line, message):
    status, text = exits(line)
    assert (status, message in text, text.count("\n")) == (2, True, 1), text
