"""Races settings of one model, each on a server of its own that stays up, over HTTP.

    python benchmarks/settings.py MODEL --prompts chat.jsonl 20 --prompts edit.jsonl 4 \\
        --server="--draft SMALL" --server="--draft none" \\
        --server="--draft SMALL --speculation fixed --max-draft-tokens 2 --no-lookup"

Every server answers each prompt, in shuffled order, and so does one that decodes plainly. A speedup
is the median, over the prompts, of the decode rate over the plain one. The exit status is 1 if any
reply differs from the plain one.
"""

import argparse
import random
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from child_server import ChildServer, child_server

from outrider.api.errors import OutriderError
from outrider.api.params import SamplingParams
from outrider.bench.cases import Case
from outrider.bench.endpoint import Endpoint
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.bench.remote import RemoteContender
from outrider.bench.runs import TimedReply
from outrider.bench.workloads import Workload, read_workloads
from outrider.system.machine import processor_name
from outrider.system.progress import stage

PLAIN = "--speculation off"


def race(
    workload: Workload, servers: dict[str, ChildServer], model: str, params: SamplingParams
) -> bool:
    """Print a workload's table, and say whether every reply was the plain one."""
    contenders = {
        flags: RemoteContender(Endpoint(server.url), model, params)
        for flags, server in servers.items()
    }
    replies: dict[str, list[TimedReply]] = {flags: [] for flags in servers}
    for contender in contenders.values():
        contender.try_out(chat=True)
    before = {flags: accepted_tokens(server) for flags, server in servers.items()}
    with stage(workload.name, len(workload.prompts)) as advance:
        for prompt in workload.prompts:
            if isinstance(messages := prompt.content, str):
                messages = [{"role": "user", "content": messages}]
            for flags in random.sample([*servers], len(servers)):
                replies[flags] += contenders[flags].run([Case(messages, [])]).replies
            advance(1)

    rows = [[workload.name, "Tokens/s", "Speedup", "Whole requests", "Kept a step", "Same"]]
    changed = 0
    for flags, own in replies.items():
        pairs = list(zip(replies[PLAIN], own, strict=True))
        timed = [(plain, fast) for plain, fast in pairs if plain.rate and fast.rate]
        seconds = sum((fast.tokens - 1) / fast.rate for _, fast in timed)
        same = sum(plain.text == fast.text for plain, fast in pairs)
        changed += len(pairs) - same
        kept = accepted_tokens(servers[flags]) - before[flags]
        tokens = sum(fast.tokens - 1 for fast in own)
        rows.append(
            [
                flags,
                f"{sum(fast.tokens - 1 for _, fast in timed) / seconds:.1f}",
                f"{Figure.of([fast.rate / plain.rate for plain, fast in timed]):.2f}",
                f"{Figure.of([plain.seconds / fast.seconds for plain, fast in pairs]):.2f}",
                f"{kept / max(tokens - kept, 1):.2f}",
                f"{same}/{len(pairs)}",
            ]
        )
    print("\n".join(table(rows)), end="\n\n", flush=True)
    return not changed


def accepted_tokens(server: ChildServer) -> float:
    return server.metric("vllm:spec_decode_num_accepted_tokens_total")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model")
    add("--server", action="append", required=True, metavar="FLAGS", help="may be repeated")
    add("--prompts", nargs=2, action="append", required=True, metavar=("FILE", "COUNT"))
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--max-tokens", type=int, default=128, help="default: %(default)s")
    add("--temperature", type=float, default=0, help="default: %(default)s")
    arguments = parser.parse_args()
    shared = arguments.model, "--threads", arguments.threads, "--max-running-requests", 2
    try:
        params = SamplingParams(
            max_tokens=arguments.max_tokens, temperature=arguments.temperature, seed=0
        )
        workloads = [read_workloads([Path(file)], int(n))[0] for file, n in arguments.prompts]
        with ExitStack() as stack:
            servers = {
                flags: stack.enter_context(child_server(*shared, *shlex.split(flags)))
                for flags in [PLAIN, *arguments.server]
            }
            print(f"{arguments.model} on {arguments.threads} threads of {processor_name()}\n")
            exact = [race(each, servers, arguments.model, params) for each in workloads]
    except OutriderError as error:
        sys.exit(f"error: {error}")
    sys.exit(not all(exact))


if __name__ == "__main__":
    main()
