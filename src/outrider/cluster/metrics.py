"""One page of metrics for all replicas, told apart by the label `engine`, as in vLLM."""

import re
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

_BARE_NAME = re.compile(rb"^(\w[\w:]*) ", re.MULTILINE)


def merged_metrics(
    pages: Mapping[int, bytes], model: str, replicas: int, replays: Mapping[str, int]
) -> bytes:
    """As text, since parsing would take longer than a scraper's period."""
    families: dict[bytes, list[bytes]] = {}
    for number, page in pages.items():
        labelled = _BARE_NAME.sub(rb'\1{engine="0"} ', page)
        labelled = labelled.replace(b'engine="0"', b'engine="%d"' % number)
        for family in labelled.split(b"# HELP ")[1:]:
            meaning, kind, samples = family.split(b"\n", 2)
            families.setdefault(b"# HELP %s\n%s\n" % (meaning, kind), []).append(samples)
    own = CollectorRegistry()
    up = Gauge("outrider_replica_up", "It has answered", ["model_name", "engine"], registry=own)
    for number in range(replicas):
        up.labels(model, number).set(number in pages)
    meaning_of_replays = "Requests whose replica was lost"
    lost = Counter("outrider_replays", meaning_of_replays, ["model_name", "outcome"], registry=own)
    for outcome, count in replays.items():
        lost.labels(model, outcome).inc(count)
    return b"".join([head + b"".join(rest) for head, rest in families.items()]) + generate_latest(
        own
    )
