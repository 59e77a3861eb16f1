"""Rank 0's back end, which sends each command to the followers and then runs it itself."""

import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from typing import cast

import torch
import xxhash

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import ModelPlan, Platform, RunnerWithHead, StepRows
from outrider.backends.model_runner import Capacity, ForwardPass, ModelRunner, Slot
from outrider.backends.step import Feed, QueuedStep, QueuingPass, StepInput, StepOutput
from outrider.backends.torch.model_runner import FedTokens, TorchPass
from outrider.backends.torch.parallel import joining
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.links import Links, Message
from outrider.backends.torch.parallel.rank import (
    SegmentCodec,
    ShardPlanner,
    identity_of,
    load_shard,
    of_shard,
)
from outrider.system.progress import stage


class Group:
    """The ranks, once all have joined. They end when it is closed or dropped."""

    def __init__(self, config: Config) -> None:
        ranks = config.tensor_parallel_size
        with joining.listen(config) as listener:
            host, port = listener.getsockname()[:2]
            self.links, self.children = Links(0), joining.start_children(config, (host, port))
            self.close = weakref.finalize(self, _end, self.links, self.children)
            try:
                with (
                    self.links.ending_on_error(),
                    stage(f"Waiting for {ranks} ranks on {host}:{port}"),
                ):
                    joining.admit(config, listener, self.links, self.children)
                    self.links.exchange("names", [config.model, config.draft])
                    self.collectives = Collectives(self.links, ranks, joining.place_of(config))
                    self.memories = list(self.links.exchange("memory").values())
            except BaseException:
                self.close()
                raise


def _end(links: Links, children: Mapping[int, joining.Child]) -> None:
    links.end()
    joining.end_children(children)


class ParallelPlatform:
    def __init__(self, config: Config, platform: Platform) -> None:
        if config.node_rank:
            raise ConfigError(f"node {config.node_rank} only follows: run `outrider serve` there")
        self._config, self._platform = config, platform
        self.plan = ShardPlanner(platform, 0, config.tensor_parallel_size).plan

    def device_memory(self) -> int | None:
        """Return the least that any rank has, since all hold shards of one size."""
        if self._platform.device_memory() is None:
            return None
        others = self._group.memories  # first, since joining takes some of this rank's
        return min(self._platform.device_memory() or 0, *others)

    def step_rows(self) -> StepRows:
        return self._platform.step_rows()

    def pass_bytes(self, plan: ModelPlan, rows: int, head: ModelPlan | None = None) -> int:
        def as_if_gathered(x: torch.Tensor) -> torch.Tensor:
            return torch.stack([x] * self._config.tensor_parallel_size)

        own_head = head and of_shard(head, as_if_gathered)
        return self._platform.pass_bytes(of_shard(plan, as_if_gathered), rows, own_head)

    def start(self) -> "ParallelBackend":
        return ParallelBackend(self._config, self._platform, self._group)

    @cached_property
    def _group(self) -> Group:
        return Group(self._config)


class ParallelBackend:
    def __init__(self, config: Config, platform: Platform, group: Group) -> None:
        self.group, self._loaded = group, 0
        with group.links.ending_on_error():
            group.links.send({"start": None})
            self._backend = platform.start()
        self.turns = self._backend.turns
        machines = f"{config.nnodes} machines" if config.nnodes > 1 else "one machine"
        ranks = f"Ranks     {config.tensor_parallel_size} on {machines}; sizes are those of one"
        self.summary = f"{self._backend.summary}\n{ranks}"
        self.setup = f"{self._backend.setup}\n{ranks}"

    def load(
        self, plan: ModelPlan, capacity: Capacity, head: ModelPlan | None = None
    ) -> "ParallelRunner":
        links = self.group.links
        command = {
            "load": plan.checkpoint.name,
            "use": plan.weights.use,
            "head": head and head.checkpoint.name,
            "is_built_in": bool(head and head.checkpoint.path == plan.checkpoint.path),
            "capacity": asdict(capacity),
        }
        with links.ending_on_error():
            links.send(command)
            joining.require_same(identity_of(plan, head), links.exchange("identity"))
            runner = load_shard(self._backend, self.group.collectives, plan, capacity, head)
            digests = runner.matrices_digest, *links.exchange("digest").values()
        self._loaded += 1
        digest = xxhash.xxh3_128_hexdigest(" ".join(digests).encode())
        return ParallelRunner(self.group, runner, self._loaded - 1, digest)

    def close(self) -> None:
        self.group.close()
        self.group.collectives.abort()
        self._backend.close()


class ParallelPass(ForwardPass, QueuingPass):
    """The followers queue each pass too, and wait for their devices when the leader does."""

    def __init__(self, group: Group, own: ForwardPass, address: Message) -> None:
        self._links, self._collectives = group.links, group.collectives
        self._own, self._address, self._codec = cast(TorchPass, own), address, SegmentCodec()

    def execute_model(self, step: StepInput) -> StepOutput:
        with self._watched():
            self._send(step)
            self._links.send({"wait": None} | self._address)
            return self._own.execute_model(step)

    def queue(self, step: StepInput, feed: Feed | None = None) -> QueuedStep:
        fed = FedTokens.of(feed)  # If this fails, the ranks are still in step.
        with self._watched():
            self._send(step, fed.segments if fed else ())
            if fed:
                self._collectives.from_leader(len(fed.segments), fed.tokens)
            return self._own.queue_with(step, fed)

    def wait(self) -> None:
        with self._watched():
            self._links.send({"wait": None} | self._address)
            self._own.wait()

    def _send(self, step: StepInput, fed: Sequence[int] = ()) -> None:
        self._links.send({"step": self._codec.pack(step.segments), "fed": fed} | self._address)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """The stall limit runs only within a call, since a queued pass may never be waited for."""
        links = self._links
        with links.ending_on_error():
            links.last_progress = time.monotonic()
            yield
            links.last_progress = None
            links.check()  # An aborted gather raises nothing on a GPU, and leaves wrong logits.


class ParallelRunner(ParallelPass, ModelRunner):
    def __init__(self, group: Group, own: RunnerWithHead, number: int, digest: str) -> None:
        super().__init__(group, own, {"model": number, "head": False})
        self._runner, self.matrices_digest = own, digest
        self.head = own.head and ParallelPass(group, own.head, {"model": number, "head": True})

    def copy_page(self, source: int, destination: int) -> None:
        self._on_every_rank("copy_page", source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        self._on_every_rank("copy_window_page", source, destination)

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        self._on_every_rank("copy_slot", source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        """Keep the memory, as the torch back end does."""

    def _on_every_rank(self, method: str, *arguments: int | Slot) -> None:
        with self._links.ending_on_error():
            self._links.send({method: arguments} | self._address)
            getattr(self._runner, method)(*arguments)
