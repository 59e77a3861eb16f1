"""`generate`, `chat` and `prepare`. Only replies go to standard output."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Generator, Iterator

from outrider.cli.options import params_from
from outrider.core.disk_cache import cache_folder
from outrider.core.errors import RequestError
from outrider.core.results import Chunk, SpeculationStats, join_chunks
from outrider.service import preparation
from outrider.service.loader import load
from outrider.service.service import Service
from outrider.text.chat.conversation import Conversation, effort_arguments


def generate(arguments: Namespace) -> None:
    params = params_from(arguments)
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    with _started(arguments) as service:
        _print_reply(service.stream(service.prompts.encode(text), params))


def chat(arguments: Namespace) -> None:
    params = params_from(arguments)
    effort = effort_arguments(arguments.reasoning_effort)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with _started(arguments) as service:
        service.prompts.require_template()
        messages = opening
        for line in _typed_lines():
            if line.strip() == "/clear":
                messages = opening
                continue
            turn = [*messages, {"role": "user", "content": line}]
            try:
                conversation = Conversation(messages=turn, template_arguments=effort)
                reply = _print_reply(
                    service.stream_chat(service.prepare_chat(conversation, params))
                )
            except RequestError as error:
                _note(f"error: {error}; /clear starts a new conversation")
            except KeyboardInterrupt:
                _note("\n[interrupted; that turn is forgotten]")
            else:
                messages = [*turn, {"role": "assistant", "content": reply}]


def prepare(arguments: Namespace) -> None:
    names = preparation.prepare(arguments.settings.config())
    _note(f"Ready: {' and '.join(names)}, with the same flags, from {cache_folder()}")


def _started(arguments: Namespace) -> contextlib.closing[Service]:
    service = Service(load(arguments.settings.config()))
    _note("\n".join(service.summary()))
    return contextlib.closing(service)


def _print_reply(stream: Generator[Chunk, None, None]) -> str:
    chunks, thinking = [], False
    with contextlib.closing(stream):
        for chunk in stream:
            print(chunk.reasoning, end="", file=sys.stderr, flush=True)
            thinking = thinking or bool(chunk.reasoning)
            if thinking and chunk.text:
                _note("\n[end of reasoning]")
                thinking = False
            print(chunk.text, end="", flush=True)
            chunks.append(chunk)
    print(flush=True)
    reply = join_chunks(chunks)
    stats = reply.stats
    cut_off = "; cut off by the length limit" if reply.finish_reason == "length" else ""
    _note(
        f"[{stats.completion_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, "
        f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted"
        f"{_explanation(stats.speculation)}{cut_off}]"
    )
    return reply.text


def _explanation(stats: SpeculationStats) -> str:
    text = ""
    if stats.by_drafter:
        text += f", {stats.tokens_per_step:.1f} tokens a step"
        text += f", estimated gain {stats.estimated_gain:.1f}x"
    if 2 * (idle := sum(stats.stood_down.values())) > stats.steps:
        commonest = next(iter(stats.stood_down)).replace("_", " ")
        text += f"; no drafts in {idle} of {stats.steps} steps: {commonest}"
    return text


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        _note("Ctrl-C stops a reply, /clear starts over, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            _note("")
            continue
        if line.strip():
            yield line


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
