"""Times the refusal of input past each limit, and the cost of ten times the usual input.

    python benchmarks/limits.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The server runs under a cap on its data, as in a container.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from child_server import ChildServer, capping_memory, child_server

from outrider.api.errors import OutriderError
from outrider.bench.layout import table

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
USER = {"role": "user", "content": "hello"}
ENDLESS_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% set r = range(99999) %}"
    "{% if m.content == 'spin' %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
    "{% elif m.content == 'talk' %}{% for a in r %}{{ 'x' * 99999 }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def body(**fields: object) -> Callable[[], bytes]:
    """A field that is a function is only built when it is needed."""

    def build() -> bytes:
        built = {name: value() if callable(value) else value for name, value in fields.items()}
        return json.dumps({"prompt": "the", "messages": [USER], "max_tokens": 1} | built).encode()

    return build


def exploding_schema() -> dict[str, object]:
    """Each level doubles the combinations that a compiler must intersect."""

    def either(level: int) -> dict[str, object]:
        options = [{"properties": {f"{side}{level}": {"const": 1}}} for side in "ab"]
        return {"anyOf": options}

    return {"type": "object", "allOf": [either(level) for level in range(40)]}


def chained_schema() -> dict[str, object]:
    links = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(15_000)}
    return {"$ref": "#/$defs/d0", "$defs": links | {"d15000": {"type": "null"}}}


def tools(count: int) -> list[object]:
    return [{"type": "function", "function": {"name": f"t{i}"}} for i in range(count)]


# The route, the body, and what the refusal must say.
PAST_THE_LIMITS: dict[str, tuple[str, Callable[[], bytes], str]] = {
    "body size": (COMPLETIONS, lambda: b" " * (17 << 20), "16 MiB"),
    "nesting": (COMPLETIONS, lambda: b"[" * (15 << 20), "100 levels of nesting"),
    "lists and objects": (COMPLETIONS, body(extra=lambda: [[]] * 3_000_000), "200,000 lists"),
    "values": (COMPLETIONS, body(prompt=lambda: [1] * 5_000_000), "1,500,000 values"),
    "prompt, as text": (COMPLETIONS, body(prompt=lambda: "a " * 7_000_000), "maximum context"),
    "prompt, as ids": (COMPLETIONS, body(prompt=lambda: [1] * 1_400_000), "maximum context"),
    "messages": (CHAT, body(messages=lambda: [USER] * 140_000), "50,000"),
    "n": (COMPLETIONS, body(n=10**9), "128"),
    "prompts times n": (COMPLETIONS, body(prompt=["a"] * 9, n=128), "limit is 1024"),
    "stop strings": (COMPLETIONS, body(stop=lambda: ["a"] * 1_000_000), "at most 1024 strings"),
    "stop length": (COMPLETIONS, body(stop=lambda: "a" * 15_000_000), "at most 1024 characters"),
    "bad words": (COMPLETIONS, body(bad_words=lambda: ["a"] * 1_000_000), "at most 1024 items"),
    "logprobs": (COMPLETIONS, body(logprobs=10**6), "from 0 to 20"),
    "prompt logprobs": (COMPLETIONS, body(prompt_logprobs=10**6), "equal to 20"),
    "all prompt logprobs": (
        COMPLETIONS,
        body(prompt=[5] * 400, n=128, prompt_logprobs=20),
        "limit is 1,000,000",
    ),
    "keys": (COMPLETIONS, body(extra=lambda: dict.fromkeys(range(1_200_000), 0)), "300,000 keys"),
    "fields": (COMPLETIONS, lambda: b"{" + b'"a":0,' * 490_000, "10,000 keys at the top level"),
    "response fields": (
        "/completion",
        body(response_fields=lambda: ["/" * 4_000_000]),
        "256 characters",
    ),
    "tokens to spell": ("/detokenize", body(tokens=lambda: [5] * 1_400_000), "131,072"),
    "tools": (CHAT, body(tools=lambda: tools(90_000)), "512"),
    "schema size": (COMPLETIONS, body(json_schema=lambda: {"const": "a" * 15_000_000}), "1 MiB"),
    "schema that explodes": (COMPLETIONS, body(json_schema=exploding_schema), "cannot be enforced"),
    "schema too deep": (COMPLETIONS, body(json_schema=chained_schema), "cannot be enforced"),
    "grammar compile time": (
        COMPLETIONS,
        body(guided_regex="(a{1000}){1000000}"),
        "passed the limit of 1 s",
    ),
    "text to tokenize": (
        "/tokenize",
        lambda: json.dumps({"content": "a " * 7_000_000}).encode(),
        "bytes",
    ),
}
PAST_THE_TEMPLATES_LIMITS = {
    "template time": (CHAT, body(messages=[USER | {"content": "spin"}]), "more than 0.5 seconds"),
    "template output": (CHAT, body(messages=[USER | {"content": "talk"}]), "maximum context"),
}


def timed(server: ChildServer, route: str, content: object) -> tuple[float, int, bytes]:
    started = time.perf_counter()
    with server.request(route, content) as response:
        text = response.read()
        return time.perf_counter() - started, response.status, text


def refusals(server: ChildServer) -> list[list[str]]:
    lines = [["Past the limit on", "Status", "Named", "Seconds"]]
    for name, (route, build, named) in (PAST_THE_LIMITS | PAST_THE_TEMPLATES_LIMITS).items():
        seconds, status, text = timed(server, route, build())
        lines.append(
            [name, str(status), "yes" if named in text.decode() else "NO", f"{seconds:.2f}"]
        )
    with contextlib.ExitStack() as streams:
        endless = {
            "prompt": ["a"] * 8,
            "n": 128,
            "max_tokens": -1,
            "ignore_eos": True,
            "stream": True,
        }
        for _ in range(2):
            streams.enter_context(server.request(COMPLETIONS, endless))
        seconds, status, text = timed(server, COMPLETIONS, endless)
    named = "yes" if b"queue is full" in text else "NO"
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.1)
    return [*lines, ["queue", str(status), named, f"{seconds:.2f}"]]


def growth(server: ChildServer) -> list[list[str]]:
    words = random.Random(0)

    def seconds(**fields: object) -> float:
        request = {"prompt": [5], "max_tokens": 1, "ignore_eos": True, "speculation": "off"}
        started = time.perf_counter()
        server.answer(COMPLETIONS, request | {"cache_prompt": False, "seed": 1} | fields)
        return time.perf_counter() - started

    def prompt(size: int) -> float:
        return seconds(prompt=words.choices(range(20, 290), k=size))

    def cached_prompt(size: int) -> float:
        """All that a prompt costs beside the model's own work, whose attention is quadratic."""
        return seconds(prompt=[5] * size, cache_prompt=True)

    def stop_list(size: int) -> float:
        stops = ["".join(words.choices("etaoin shrdlu", k=12)) for _ in range(size)]
        return seconds(stop=stops, max_tokens=100)

    def queue(size: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(size) as clients:
            list(clients.map(lambda _: seconds(max_tokens=4), range(size)))
        return time.perf_counter() - started

    lines = [["Input", "Usual", "Seconds", "Ten times that", "Ratio"]]
    cached_prompt(4000)
    for measure, usual in ((prompt, 400), (cached_prompt, 400), (stop_list, 100), (queue, 100)):
        pairs = [(measure(usual), measure(10 * usual)) for _ in range(3)]
        small, large = map(statistics.median, zip(*pairs, strict=True))
        name = measure.__name__.replace("_", " ")
        lines.append([name, str(usual), f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--cap", type=int, default=1500, help="megabytes of data (default: %(default)s)")
    arguments = parser.parse_args()

    flags = [arguments.model, "--chat-template", ENDLESS_TEMPLATE]
    try:
        with child_server(*flags, before=capping_memory(arguments.cap)) as server:
            print("\n".join(table(refusals(server))), end="\n\n", flush=True)
            print("\n".join(table(growth(server))))
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
