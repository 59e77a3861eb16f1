"""A Serve application's `args`: the fields of the two settings classes, and `replicas`."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from outrider.api.config import Config
from outrider.api.controls import PlannerControls
from outrider.api.errors import ConfigError, check_count
from outrider.api.suggestions import did_you_mean
from outrider.cluster.placement import MAX_REPLICAS, refuse_a_numbered_gpu
from outrider.server.settings import ServerSettings

_OF_THE_PROXY = ("host", "port", "ssl_certfile", "ssl_keyfile")

Kind = TypeVar("Kind")


def read_arguments(args: Mapping[str, Any]) -> tuple[Config, ServerSettings, int]:
    args = {str(key).replace("-", "_"): value for key, value in args.items()}
    _refuse_unknown(args, ["replicas", *_names(Config), *_names(ServerSettings)])
    if isinstance(controls := args.get("controls"), Mapping):
        _refuse_unknown(controls, _names(PlannerControls))
    if misplaced := [key for key in _OF_THE_PROXY if key in args]:
        raise ConfigError(f"{misplaced[0]} belongs in Serve's http_options, whose proxy listens")
    config, replicas = _read(Config, args), _read(int, args.get("replicas", 1), "replicas")
    check_count("replicas", replicas, 1, MAX_REPLICAS)
    refuse_a_numbered_gpu(config)
    if config.tensor_parallel_size > 1:
        raise ConfigError("a replica runs on one GPU, so tensor_parallel_size must be 1")
    if config.threads is None:  # the nodes to divide may not have joined yet
        raise ConfigError("give threads, the number of CPUs that each replica reserves")
    return config, _read(ServerSettings, args), replicas


def _names(kind: type[Any]) -> list[str]:
    return [field.name for field in fields(kind)]


def _refuse_unknown(given: Collection[str], known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(f"unknown argument {key!r}{did_you_mean(key, known)}")


def _read(kind: type[Kind], value: object, name: str = "") -> Kind:
    """Convert a value, whose numbers may be quoted. No error shows it, as it may be an API key."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        where = name or ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{where}: {reason}" if where else reason) from None
