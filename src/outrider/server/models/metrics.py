"""The metrics of several models in one scrape, each sample with its model's name."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import Metric

from outrider.server.engines import LocalEngine
from outrider.server.metrics import family, label
from outrider.server.models.slot import ModelSlot, Served
from outrider.service.pooling import PoolingService

_SampleKey = tuple[str, tuple[tuple[str, str], ...]]


def pooling_metrics(service: PoolingService) -> Iterator[Metric]:
    labels = {"model_name": service.config.name, "engine": "0"}
    yield family(
        "vllm:prompt_tokens_total", "Prompt tokens, cached or not", service.tokens, **labels
    )
    yield family("outrider_pooled_texts_total", "Texts embedded or scored", service.texts, **labels)


def metrics_of(name: str, served: Served) -> list[Metric]:
    if isinstance(served, PoolingService):
        return [*pooling_metrics(served)]
    assert isinstance(served, LocalEngine)
    families = [each for each in served.counters.collect() if not each.name.startswith("process_")]
    for each in families:
        named = {"model_name": label(name)}
        each.samples = [sample._replace(labels=named | sample.labels) for sample in each.samples]
    return families


def summed(families: Iterable[Metric]) -> list[Metric]:
    """Join families of one name, and add up their samples that have the same labels."""
    joined: dict[str, tuple[Metric, dict[_SampleKey, float]]] = {}
    for each in families:
        _, values = joined.setdefault(each.name, (each, {}))
        for name, labels, value, *_ in each.samples:
            key = name, tuple(labels.items())
            values[key] = values.get(key, 0) + value
    result = []
    for first, values in joined.values():
        result.append(metric := Metric(first.name, first.documentation, first.type))
        for (name, pairs), value in values.items():
            metric.add_sample(name, dict(pairs), value)
    return result


def pool_metrics(slots: Sequence[ModelSlot], budget: int) -> Iterator[Metric]:
    """Describe the models that were asked for. `/metrics` needs no key, so it names no other."""
    used = {slot.offer.name: slot for slot in slots if slot.loads or slot.failures or slot.waiting}
    yield family("outrider_memory_budget_bytes", "The memory that all models share", budget)
    for name, meaning, value_of in (
        ("loaded", "Whether the model is loaded", lambda slot: bool(slot.served)),
        ("memory_bytes", "The most that it takes", lambda slot: slot.memory * bool(slot.served)),
        ("requests_waiting", "Requests that wait for it to load", lambda slot: len(slot.waiting)),
        ("loads_total", "Times that it was loaded", lambda slot: slot.loads),
        ("load_failures_total", "Times that it failed to load", lambda slot: slot.failures),
    ):
        values = {model: value_of(slot) for model, slot in used.items()}
        yield family(f"outrider_model_{name}", meaning, values, "model_name")
