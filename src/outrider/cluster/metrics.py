"""Merges the metrics of all replicas, which the label `engine` tells apart, as in vLLM."""

from collections.abc import Mapping

from prometheus_client import Metric

from outrider.server.metrics.prometheus import family, render


def merged_metrics(
    by_replica: Mapping[int, list[Metric]], model: str, replicas: int, replays: Mapping[str, int]
) -> bytes:
    merged: dict[str, Metric] = {}
    for number, families in by_replica.items():
        for each in families:
            metric = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for name, labels, value, *_ in each.samples:
                metric.add_sample(name, labels | {"engine": str(number)}, value)
    up = {number: number in by_replica for number in range(replicas)}
    own = (
        ("outrider_replica_up", "Whether the replica answered this scrape", up, "engine"),
        ("outrider_replays_total", "Requests whose replica was lost", replays, "outcome"),
    )
    return render([*merged.values(), *(family(*row, model_name=model) for row in own)])
