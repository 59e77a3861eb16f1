"""Has bash read a block, so that quoting, variables and `cd` mean what they do in a terminal.

Its builtins really run. It finds no program, and records each call of one instead.
"""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_PRELUDE = r"""
set -euo pipefail
PATH=/nonexistent
command_not_found_handle() {
    local input name
    IFS= read -r -d '' input || true
    {
        printf '%s\0' "$PWD" "$input" "$#" "$@"
        for name in $(compgen -e); do printf '%s=%s\0' "$name" "${!name-}"; done
    } >"$_records/$EPOCHREALTIME-$BASHPID"
}
"""
# Bash would not look for these on PATH.
_NOT_ON_PATH = re.compile(r"\bsource\b|(?<!\S)\.(?:venv/bin|ci)/\w+")
_BASHS_OWN = {"PATH", "PWD", "OLDPWD", "SHLVL", "_"}


@dataclass(frozen=True)
class Command:
    program: str
    words: list[str]
    variables: dict[str, str]
    folder: Path
    input: str = ""

    def values_of(self, *flags):
        return [
            word for flag, word in zip(self.words, self.words[1:], strict=False) if flag in flags
        ]


def commands_in(script, folder, variables):
    """The script may read the `variables`, and no others."""
    detours = "".join(
        f'{name}() {{ command_not_found_handle {name} "$@"; }}\n'
        for name in _NOT_ON_PATH.findall(script)
    )
    given = "".join(f"{name}={value}\n" for name, value in variables.items())
    with tempfile.TemporaryDirectory() as records:
        whole = f"_records={records}\n{given}{_PRELUDE}{detours}{script}\nwait"
        bash = [shutil.which("bash"), "--norc", "-c", whole]
        result = subprocess.run(
            bash, cwd=folder, env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return [_read(record) for record in sorted(Path(records).iterdir())]


def _read(record):
    folder, text, count, *rest = record.read_text().split("\0")[:-1]
    (program, *words), exported = rest[: int(count)], rest[int(count) :]
    pairs = (each.split("=", 1) for each in exported)
    variables = {name: value for name, value in pairs if name not in _BASHS_OWN}
    return Command(program.removeprefix(".venv/bin/"), words, variables, Path(folder), text)
