"""Groups of ranks on loopback, whose followers are threads, since a process takes seconds."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from outrider import SamplingParams
from outrider.api.config import Config
from outrider.backends.torch.parallel.follower import follow
from tests.support.running import essence, random_tokens, serving

ON_CPU = {"backend": "torch", "device": "cpu", "max_model_len": 128, "kv_cache_tokens": 512}
SAMPLED = SamplingParams(max_tokens=5, temperature=0.8, seed=1, logprobs=3, ignore_eos=True)
# The first passes a page's end, and the second finds a part of a page in the prefix cache.
PROMPTS = [random_tokens(19), random_tokens(3, seed=1)]
LATER_PROMPT = [*PROMPTS[0][:18], 7]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def following(path, ranks, last=(), **settings):
    """Give the leader's settings and the followers' futures. `last` changes the last rank's."""
    nodes = {"nnodes": ranks, "master_addr": "127.0.0.1", "master_port": free_port()}
    settings = ON_CPU | nodes | {"tensor_parallel_size": ranks} | settings
    configs = [Config(model=str(path), node_rank=rank, **settings) for rank in range(ranks)]
    configs[-1] = replace(configs[-1], **dict(last))
    with ThreadPoolExecutor(ranks) as pool:
        yield settings, [pool.submit(follow, each, on_failure=print) for each in configs[1:]]


@contextlib.contextmanager
def group_of(path, ranks, drafters=None, **settings):
    with following(path, ranks, **settings) as (own, followers):
        with serving(path, drafters, **own) as service:
            yield service
        assert [each.result() for each in followers] == [None] * (ranks - 1)


def completions_of(service):
    return service.complete(PROMPTS, SAMPLED) + service.complete([LATER_PROMPT], SAMPLED)


def replies_of(path, ranks, **settings):
    with group_of(path, ranks, speculation="off", **settings) as service:
        return list(map(essence, completions_of(service)))
