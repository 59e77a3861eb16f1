"""Rank 0's back end, which sends each command to the followers and then runs it itself."""

import time
import weakref
from collections.abc import Collection, Mapping
from dataclasses import asdict
from functools import cached_property

import torch
import xxhash

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.interface import ModelPlan, Platform, RunnerWithHead, StepRows
from outrider.backends.model_runner import Capacity, ForwardPass
from outrider.backends.step import StepInput, StepOutput
from outrider.backends.torch.parallel import joining
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.links import Links, Message
from outrider.backends.torch.parallel.rank import (
    ShardPlanner,
    identity_of,
    load_shard,
    of_shard,
    pack,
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
        return ParallelRunner(links, runner, self._loaded - 1, digest)

    def close(self) -> None:
        self.group.close()
        self.group.collectives.abort()
        self._backend.close()


class ParallelPass(ForwardPass):
    def __init__(self, links: Links, own: ForwardPass, address: Message) -> None:
        self._links, self._own, self._address = links, own, address

    def execute_model(self, step: StepInput) -> StepOutput:
        links = self._links
        with links.ending_on_error():
            links.last_progress = time.monotonic()
            links.send({"step": list(map(pack, step.segments))} | self._address)
            output = self._own.execute_model(step)
            links.last_progress = None
            links.check()  # An aborted gather raises nothing on a GPU, and leaves wrong logits.
        return output


class ParallelRunner(ParallelPass):
    def __init__(self, links: Links, own: RunnerWithHead, number: int, digest: str) -> None:
        super().__init__(links, own, {"model": number, "head": False})
        self._runner, self.matrices_digest = own, digest
        self.head = own.head and ParallelPass(links, own.head, {"model": number, "head": True})

    def copy_page(self, source: int, destination: int) -> None:
        with self._links.ending_on_error():
            self._links.send({"copy_page": [source, destination]} | self._address)
            self._runner.copy_page(source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        with self._links.ending_on_error():
            self._links.send({"copy_window_page": [source, destination]} | self._address)
            self._runner.copy_window_page(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        """Keep the memory, as the torch back end does."""
