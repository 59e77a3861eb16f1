"""Processes on a real pseudo-terminal, and on pipes that close."""

import contextlib
import os
import pty
import re
import signal
import subprocess

import pytest

from outrider import LLM, SamplingParams
from tests.support.checkpoints import edit_json
from tests.support.running import OUTRIDER, run_cli


def started(*arguments, **options):
    return subprocess.Popen([*OUTRIDER, *map(str, arguments)], **options)


class Session:
    def __init__(self, process, terminal):
        self.process, self._terminal, self._unread = process, terminal, b""

    def type(self, text):
        os.write(self._terminal, text.encode())

    def until(self, pattern):
        """What the terminal gets, up to the end of the first match."""
        while not (found := re.search(pattern.encode(), self._unread)):
            try:
                self._unread += os.read(self._terminal, 4096)
            except OSError:
                pytest.fail(f"it ended without {pattern!r}, after {self._unread!r}")
        seen, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return seen.decode(errors="replace")


@contextlib.contextmanager
def on_a_terminal(*arguments, **streams):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) | streams
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}
    with started(*arguments, env=environment, **streams) as process:
        os.close(theirs)
        try:
            yield Session(process, ours)
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture
def endless(own_copy):
    """A model without an end token, whose template refuses a conversation that holds "wait"."""
    edit_json(own_copy / "config.json", max_position_embeddings=200_000, eos_token_id=None)
    edit_json(own_copy / "generation_config.json", eos_token_id=None)
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}"
        "{{ raise_exception(messages | map(attribute='content') | list | tojson) "
        "if 'wait' in messages[-1].content }}"
    )
    edit_json(own_copy / "tokenizer_config.json", eos_token=None, chat_template=template)
    return own_copy


def test_a_chat_goes_on_after_ctrl_c_and_takes_pasted_lines_as_one_turn(endless):
    with on_a_terminal("chat", endless, "--speculation", "fixed") as session:
        [lookup] = re.findall(r"from (\x1b\[[\d;]+m)lookup", session.until("> "))
        session.type("the herd\r")
        session.until(re.escape(lookup))
        session.process.send_signal(signal.SIGINT)
        session.until(r"\[stopped after \d+ tokens\]")
        can_paste = "\x1b[?2004h" in session.until("dropped from[^>]*> ")
        session.type("\x1b[200~they\rwait\x1b[201~\r" if can_paste else "wait\r")
        sent = r'["they\nwait"]' if can_paste else '["wait"]'
        assert f"rejected the messages: {sent}" in session.until("/clear starts a new[^>]*> ")
        session.type("\x04")
        assert session.process.wait(timeout=60) == 0


def test_a_typed_chat_gives_a_pipe_nothing_but_answers(target):
    with on_a_terminal("chat", target, "--max-tokens", 12, stdout=subprocess.PIPE) as session:
        session.until("> ")
        session.type("the herd\n")
        session.until("estimated gain[^>]*> ")
        session.type("\x04")
        piped = session.process.communicate(timeout=60)[0].decode()
    with LLM(target) as llm:
        params = SamplingParams(max_tokens=12, temperature=0)
        assert piped == llm.chat([{"role": "user", "content": "the herd"}], params).text + "\n"


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("closed pipe", 0)])
def test_generate_ends_quietly(endless, ending, status):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with started("generate", endless, "the", "--max-tokens", 199_000, **pipes) as process:
        assert process.stdout.read(1)
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        last = process.communicate(timeout=60)[1].decode().splitlines()[-1]
    assert process.returncode == status
    assert last.startswith("[stopped after" if ending == "ctrl-c" else "KV cache")


def test_a_closed_standard_error_sends_nothing_to_standard_output():
    result = run_cli("serve", "m", "--port", "x", preexec_fn=lambda: os.close(2))
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize("line", ["--help", "serve m --dry-run"])
def test_output_that_nobody_reads_is_no_error(line):
    reader, writer = os.pipe()
    os.close(reader)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(writer, "w") as closed:
        command = [*OUTRIDER, *line.split()]
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=buffered)
    assert (result.returncode, result.stderr) == (0, b"")
