"""A rank other than the first. It has no engine and no HTTP server, and only obeys the leader."""

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from outrider.api.config import Config
from outrider.api.errors import EngineError, ModelError
from outrider.backends.interface import ModelPlan, RunnerWithHead
from outrider.backends.model_runner import Capacity, Slot
from outrider.backends.step import StepInput
from outrider.backends.torch.backend import TorchPlatform
from outrider.backends.torch.model_runner import FedTokens, TorchPass
from outrider.backends.torch.parallel import joining
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.links import Links, Message
from outrider.backends.torch.parallel.rank import (
    SegmentCodec,
    ShardPlanner,
    identity_of,
    load_shard,
)
from outrider.models.heads.fit import HeadTarget
from outrider.models.heads.kinds import kind_of
from outrider.models.heads.registry import build_head, check_config
from outrider.models.registry import build_model
from outrider.system.progress import stage
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import download, open_checkpoint

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 10


def exit_soon(failure: str) -> None:
    """End this process even if it is stuck on its device, or busy with a long load."""

    def give_up() -> None:
        logger.error("error: %s", failure)
        os._exit(1)

    timer = threading.Timer(_GRACE_SECONDS, give_up)
    timer.daemon = True
    timer.start()


def follow(
    config: Config, rank: int | None = None, on_failure: Callable[[str], None] = exit_soon
) -> None:
    """Follow until the leader closes. With no `rank`, be this machine's first and start others."""
    is_first, rank = rank is None, rank or joining.ranks_here(config)[0]
    links, children = Links(rank), {}
    try:
        with stage(f"Rank {rank} is joining rank 0") if is_first else contextlib.nullcontext():
            address = joining.connect(config, rank, links)
        links.on_failure(on_failure)
        children = joining.start_children(config, address) if is_first else {}
        with links.ending_on_error():
            _obey(config, links)
    except EngineError:
        if links.failure:
            raise
    finally:
        links.end(f"rank {rank} was stopped")
        joining.end_children(children)


def _obey(config: Config, links: Links) -> None:
    platform, ranks = TorchPlatform(config), config.tensor_parallel_size
    planner = ShardPlanner(platform, links.rank, ranks)
    # The files may lie elsewhere on this machine, so its own names stand for the leader's.
    model, draft = links.exchange("names")[0]
    names = {draft: config.draft or draft, model: config.model}
    collectives = Collectives(links, ranks, joining.place_of(config))
    links.exchange("memory", platform.device_memory())
    links.receive()  # The leader's plan fits.
    backend, runners = platform.start(), list[RunnerWithHead]()
    codecs = defaultdict[TorchPass, SegmentCodec](SegmentCodec)
    while True:
        match command := links.receive()[0]:
            case {"load": _, "capacity": capacity}:
                plan, head = _planned(planner, command, names)
                links.exchange("identity", identity_of(plan, head))
                runners.append(load_shard(backend, collectives, plan, Capacity(**capacity), head))
                links.exchange("digest", runners[-1].matrices_digest)
            case {"step": segments, "fed": places}:
                network = _network(runners, command)
                fed = FedTokens(places, collectives.from_leader(len(places))) if places else None
                network.queue_with(StepInput(codecs[network].unpack(segments)), fed)
            case {"wait": _}:  # which is when a fault on this rank's device shows
                _network(runners, command).wait()
            case {"copy_page": pages, "model": number}:
                runners[number].copy_page(*pages)
            case {"copy_window_page": pages, "model": number}:
                runners[number].copy_window_page(*pages)
            case {"copy_slot": slots, "model": number}:
                runners[number].copy_slot(*map(Slot._make, slots))
            case _:
                raise EngineError(f"an unknown command came from rank 0: {list(command)}")


def _network(runners: Sequence[RunnerWithHead], command: Message) -> TorchPass:
    runner = runners[command["model"]]
    return cast(TorchPass, runner.head if command["head"] else runner)


def _planned(
    planner: ShardPlanner, command: Message, names: Mapping[str, str]
) -> tuple[ModelPlan, ModelPlan | None]:
    def opened(name: str, drafting: bool) -> Checkpoint:
        return download(open_checkpoint(names.get(name, name), check_config, drafting))

    checkpoint = opened(command["load"], command["use"] == "draft")
    model = build_model(checkpoint)
    plan = planner.plan(model.decoder, checkpoint, model.tensors, command["use"])
    if not command["head"]:
        return plan, None
    source = checkpoint if command["is_built_in"] else opened(command["head"], drafting=True)
    if not (kind := "MTP" if command["is_built_in"] else kind_of(source)):
        raise ModelError(f"{source.name} is not a draft head, and rank 0's draft is one")
    if checkpoint.is_gguf:
        tokenizer = load_gguf_tokenizer(checkpoint.name, checkpoint.gguf_metadata)
    else:
        tokenizer = load_folder_tokenizer(checkpoint.path)
    tokens = min(model.decoder.vocab_size, len(tokenizer.pieces))
    head = build_head(source, kind, HeadTarget(checkpoint.name, model.decoder, tokens))
    return plan, planner.plan(head.head, source, head.tensors, "head")
