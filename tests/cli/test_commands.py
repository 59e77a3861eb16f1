"""The commands. Only tests of signals, limits and caches start a process."""

import os
import re
import shutil
import signal
import socket
import sys

import httpx
import psutil
import pytest

from outrider import LLM, SamplingParams
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_one_error_line, outrider
from tests.support.gguf_files import write_gguf
from tests.support.running import FREE_ROWS, run_cli, server_process, wait_until

GREEDY = SamplingParams(max_tokens=12, temperature=0)


def as_printed(text):
    return text + "\n"


def test_generate_prints_the_reply_and_says_what_runs(target, draft):
    flags = ["--speculation", "fixed", "--max-draft-tokens", 3, "--no-lookup", "--threads", 1]
    flags += ["--quantization", "q4_0", "--max-model-len", 64, "--instruction-set", "portable"]
    result = outrider("generate", target, "the rider", "--draft", draft, "--max-tokens", 12, *flags)
    with LLM(target, quantization="q4_0", instruction_set="portable") as llm:
        assert result.stdout == as_printed(llm.generate("the rider", GREEDY).text)
    assert f"Drafters  {draft} (fixed, up to 3 tokens)" in result.stderr
    for fact in ("(q4_0+q8_0", "instruction set portable, threads 1", "64 tokens"):
        assert fact in result.stderr


def test_chat_keeps_the_conversation(target):
    result = outrider(
        "chat", target, "--max-tokens", 12, input="the herd\n\nthe river\n/clear\nthe herd\n"
    )
    messages, expected = [], ""
    with LLM(target) as llm:
        for content in ("the herd", "the river"):
            messages.append({"role": "user", "content": content})
            messages.append({"role": "assistant", "content": llm.chat(messages, GREEDY).text})
            expected += as_printed(messages[-1]["content"])
    assert result.stdout == expected + as_printed(messages[1]["content"])


def test_a_piped_chat_ends_at_a_refused_turn(target):
    result = outrider(
        "chat", target, "--max-model-len", 64, input="the herd " * 99 + "\nthe herd\n"
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch("error: .*64.*", result.stderr.splitlines()[-1])


def is_runnable(thread):
    try:
        return psutil.Process(thread.id).status() == psutil.STATUS_RUNNING
    except psutil.NoSuchProcess:
        return False


def test_serve_runs_two_gguf_files_then_idles_and_stops(target, draft, tmp_path):
    main, small = (write_gguf(tmp_path / f"{f.name}.gguf", f) for f in (target, draft))
    with server_process(
        main, "--draft", small, "--threads", 2, "--step-costs", FREE_ROWS.step_costs
    ) as server:
        assert server.url.startswith("http://127.0.0.1:")
        body = {"prompt": "the", "n_predict": 40, "seed": 2}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
        assert reply["timings"]["draft_n_accepted"] > 0

        process = psutil.Process(server.process.pid)
        # A thread that spins is always runnable.
        wait_until(lambda: not any(is_runnable(t) for _ in range(20) for t in process.threads()))

        server.process.send_signal(signal.SIGINT)
        assert "Traceback" not in server.process.communicate(timeout=30)[1]


def test_a_second_start_compiles_nothing_and_a_damaged_cache_is_rebuilt(cache, target, tmp_path):
    LLM(target).close()
    shutil.copytree(cache / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("tmp*"))

    def start():
        arguments = ["generate", target, "the", "--max-tokens", 8]
        result = run_cli(*arguments, env=os.environ | {"OUTRIDER_CACHE": str(tmp_path)})
        assert result.returncode == 0
        return result.stdout, "Compiling" in result.stderr, "Packing" in result.stderr

    def files():
        """A file that is written again has a new inode."""
        paths = tmp_path.glob("*/*")
        return {path: path.stat().st_ino for path in paths if path.suffix != ".source"}

    reply, *work = start()
    written = files()
    assert work == [False, True]
    assert (start(), files()) == ((reply, False, False), written)
    # Of the kernels, only lookup's are damaged, since they are the quickest to compile.
    for path in (p for p in written if p.parent.name != "kernels" or "lookup" in p.name):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert start() == (reply, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--draft", "gone.gguf"], "'gone.gguf' not found"),
        (["--threads", "0"], "threads must be"),
        (["--max-model-len", "9999"], "own context of 512"),
        (["--chat-template", "line\nbreak"], r"cannot read line\nbreak"),
        (["--speculation", "sometimes"], "must be one of auto, fixed, off"),
        (["--drafts", "x"], "'--drafts'; did you mean --draft?"),
        (["--port", "70000"], "--port must be"),
    ],
)
def test_a_bad_flag_gets_one_line(target, flags, message):
    assert_one_error_line(outrider("serve", target, "--port", 0, *flags), message)


def test_a_busy_port_gets_one_line(target):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_error_line(
            outrider("serve", target, "--port", port), f"{port} is already in use"
        )


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_too_little_memory_gets_one_line(own_copy):
    import resource

    edit_json(own_copy / "config.json", max_position_embeddings=10**7)
    result = run_cli(
        *["generate", own_copy, "the", "--max-model-len", 10**7],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
    )
    assert_one_error_line(result, "not enough memory")


def is_stopping(server):
    try:
        return httpx.get(f"{server.url}/health", timeout=60).status_code != 200
    except httpx.TransportError:
        return True


@pytest.mark.parametrize(
    ("signals", "timeout"), [([signal.SIGTERM], 0), ([signal.SIGINT, signal.SIGINT], 3600)]
)
def test_stopping_in_mid_reply_tells_the_client(own_copy, signals, timeout):
    edit_json(own_copy / "config.json", max_position_embeddings=500_000)
    body = {"prompt": "the", "n_predict": -1, "ignore_eos": True, "stream": True}
    with (
        server_process(own_copy, "--shutdown-timeout", timeout) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as reply,
    ):
        lines = filter(None, reply.iter_lines())
        next(lines)  # The headers come before the reply has begun.
        for number in signals:
            server.process.send_signal(number)
            wait_until(lambda: is_stopping(server))
        *_, error, done = lines
        assert ("the model was shut down" in error, done) == (True, "data: [DONE]")
        assert "Traceback" not in server.process.communicate(timeout=30)[1]


@pytest.mark.parametrize(("threads", "packed"), [(2, False), (1, True), (2, True)])
def test_a_refused_thread_gets_a_line_and_no_traceback(target, own_copy, tmp_path, threads, packed):
    # The compiler's child needs a thread too, so the kernels are cached beforehand.
    LLM(own_copy if packed else target).close()
    (tmp_path / "sitecustomize.py").write_text("import threading; threading.stack_size(1 << 60)")
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = run_cli("generate", own_copy, "the", "--threads", threads, env=environment)
    assert result.stderr.splitlines()[-1].startswith("error: the system refused")
    assert "Cannot write the cache" not in result.stderr
    assert "Traceback" not in result.stderr
