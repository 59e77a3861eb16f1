"""Races Outrider against its peers over HTTP.

    python -m race.speed TYPE --peers FOLDER --models FOLDER --heats --prompts FILE FIRST COUNT ...
    python -m race.speed TYPE --peers FOLDER --models FOLDER --prompts FILE FIRST COUNT ...

The heats time each setting of each peer. The final, on other prompts, has every peer's best
setting, the quickest peer without speculation, and Outrider: plain, with lookup, and with a draft
model too. All stay up, and take each prompt in shuffled order.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from child_server import child_server
from race import results
from race.peers import ENTRANTS, parser_of, peer_server

from outrider.api.errors import OutriderError
from outrider.api.params import SamplingParams
from outrider.bench.cases import Case
from outrider.bench.endpoint import Endpoint
from outrider.bench.remote import RemoteContender
from outrider.bench.runs import TimedReply
from outrider.bench.workloads import Prompt, read_workloads

Workloads = Mapping[str, list[Prompt]]
OURS = {
    "plain": "--speculation off --draft none",
    "lookup": "--draft none",
    "draft": "--draft {draft}",
}
_HEAT_TOKENS, _FINAL_TOKENS = 64, 128


def replies_of(
    urls: Mapping[str, str], prompts: list[Prompt], tokens: int
) -> dict[str, list[TimedReply]]:
    params = SamplingParams(max_tokens=tokens, temperature=0)
    contenders = {name: RemoteContender(Endpoint(url), "", params) for name, url in urls.items()}
    replies: dict[str, list[TimedReply]] = {name: [] for name in urls}
    for prompt in prompts:
        for name in random.sample([*urls], len(urls)):
            time.sleep(0.1)  # The last server's threads may still be spinning.
            replies[name] += contenders[name].run([Case(prompt.content, [])]).replies
    return replies


def run_heats(workloads: Workloads, given: argparse.Namespace) -> None:
    """A peer's settings race one another, since all the peers' would not fit in memory."""
    for peer in given.only or ENTRANTS:
        with ExitStack() as stack:
            urls = {
                setting: stack.enter_context(peer_server(peer, setting, given))
                for setting in ENTRANTS[peer]["settings"]
            }
            rates = {
                workload: {
                    setting: statistics.fmean([reply.rate for reply in own if reply.rate] or [0])
                    for setting, own in replies_of(urls, prompts, _HEAT_TOKENS).items()
                }
                for workload, prompts in workloads.items()
            }
        earlier = results.load_own().get(part := f"heats {given.type}", {}).get(peer, {})
        results.save(part, peer, earlier | rates)


def finalists(heats: Mapping[str, Mapping[str, float]], places: int) -> list[tuple[str, str]]:
    """Return peers and their settings, given each one's rates on one workload."""
    rates = {(peer, name): rate for peer, own in heats.items() for name, rate in own.items()}
    best = [(peer, max(own, key=own.__getitem__)) for peer, own in heats.items()]
    plain = max((pair for pair in rates if pair[1].startswith("plain")), key=rates.__getitem__)
    return [*dict.fromkeys([*sorted(best, key=rates.__getitem__, reverse=True)[:places], plain])]


def run_final(workloads: Workloads, given: argparse.Namespace) -> None:
    heats = results.load_own().get(f"heats {given.type}", {})
    if missing := [peer for peer in ENTRANTS if not workloads.keys() <= heats.get(peer, {}).keys()]:
        sys.exit(f"error: first run the heats of {', '.join(missing)}")
    target, draft = (given.models / f"{size}-{given.type}.gguf" for size in ("1.7B", "135M"))
    shared = target, "--threads", results.THREADS, "--backend", "cpu"
    with ExitStack() as stack:
        ours = {}
        for name, flags in OURS.items():
            words = (word.format(draft=draft) for word in flags.split())
            ours[f"Outrider: {name}"] = url = stack.enter_context(child_server(*shared, *words)).url
            RemoteContender(Endpoint(url), "", SamplingParams()).try_out(chat=True)
        for workload, prompts in workloads.items():
            qualified = finalists({p: own[workload] for p, own in heats.items()}, given.places)
            with ExitStack() as peers:
                urls = ours | {
                    f"{peer}: {setting}": peers.enter_context(peer_server(peer, setting, given))
                    for peer, setting in qualified
                }
                replies = replies_of(urls, prompts, _FINAL_TOKENS)
            texts = [[reply.text for reply in replies[name]] for name in ours]
            if texts != [texts[0]] * len(ours):
                sys.exit("error: speculation changed a reply")
            samples = {name: _samples(own) for name, own in replies.items()}
            results.save(f"final {given.type}", workload, samples)


def _samples(replies: list[TimedReply]) -> dict[str, list[float]]:
    return {
        "decode": [reply.rate for reply in replies],
        "prefill": [reply.prefill_rate for reply in replies],
        "tokens": [reply.tokens for reply in replies],
        "seconds": [reply.seconds for reply in replies],
    }


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--heats", action="store_true")
    parser.add_argument("--only", action="append", choices=ENTRANTS, help="repeat a peer's heats")
    parser.add_argument("--places", type=int, default=len(ENTRANTS), help="peers in the final")
    parser.add_argument("--prompts", nargs=3, action="append", required=True)
    given, workloads = parser.parse_args(), {}
    try:
        for file, first, count in given.prompts:
            [workload] = read_workloads([Path(file)], int(first) + int(count))
            workloads[workload.name] = workload.prompts[int(first) :]
        (run_heats if given.heats else run_final)(workloads, given)
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
