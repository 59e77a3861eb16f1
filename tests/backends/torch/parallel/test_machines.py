"""`outrider serve` on several machines, each of which is a process on loopback here."""

import contextlib
import json
import re
import subprocess
import sys

import httpx
import pytest
import torch

from tests.backends.torch.parallel.rig import ON_CPU, free_port
from tests.deploy.containers import LOOPBACK, client_of_process, process_of
from tests.deploy.manifests import PARALLEL_FILES, ROOT, compose_container, compose_service
from tests.support.heads.cases import SELECTOR
from tests.support.heads.dflash import write_original
from tests.support.modern import glm5_next
from tests.support.running import client_of, random_tokens, server_process
from tests.support.settings import ADAPTIVE_ENVIRONMENT
from tests.weights.nvfp4_files import write_nvfp4

pytestmark = pytest.mark.torch_backend

SERVE = [sys.executable, "-m", "outrider.cli.container"]
ON_CPU_FLAGS = ["--backend=torch", "--device=cpu", "--max-model-len=500", *LOOPBACK]
LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": [glm5_next.KDA, glm5_next.MLA],
    "mlp_layer_types": ["dense", "sparse"],
}
BLOCK = {"block_size": 8, "target_layer_ids": [0, 1]}
# One is past index_topk from the start, and the other gets there while it is being drafted for.
PROMPTS = [
    random_tokens(glm5_next.SHAPE["index_topk"] + extra, seed=seed)
    for seed, extra in enumerate([21, -2])
]
REQUEST = {"prompt": PROMPTS, "max_tokens": 9, "seed": 1, "logprobs": 2, "ignore_eos": True}


@contextlib.contextmanager
def running(**options):
    with subprocess.Popen(**options, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def last_words(process):
    return process.communicate(timeout=100)[1].splitlines()[-1], process.returncode


def is_quantized(module):
    """As published: the routed experts and the dense MLPs."""
    return re.search(r"layers\.\d+\.mlp\.(experts\.\d+\.)?(gate|up|down)_proj$", module)


def test_the_compose_files_serve_glm_flash_in_nvfp4_with_dflash2_on_four_machines(tmp_path):
    floats = glm5_next.CASES["glm5_next"].write(tmp_path / "floats", torch.bfloat16, **LAYERS)
    model = write_nvfp4(floats, tmp_path / "glm", is_quantized)
    head = write_original(tmp_path / "head", floats, settings=BLOCK | SELECTOR).path
    (length := tmp_path / "length").write_text("force 7")  # A random head would earn no drafts.
    variables = ADAPTIVE_ENVIRONMENT | {"MODEL": str(model), "DFLASH_MODEL": str(head)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def node(rank):
        service = compose_service(PARALLEL_FILES, **variables, NODE_RANK=str(rank))
        service["environment"]["VLLM_ADAPTIVE_K_CONTROL"] = str(length)
        service["environment"]["VLLM_DRAFT_TRUNC_CONTROL"] = str(tmp_path / "cut")
        options = process_of(compose_container(service) | {"command": SERVE}, *ON_CPU_FLAGS)
        return options | {"cwd": ROOT}

    with client_of(model, **ON_CPU, speculation="off") as alone:
        expected = alone.post("/v1/completions", json=REQUEST).json()
    with contextlib.ExitStack() as stack:
        followers = [stack.enter_context(running(**node(rank))) for rank in (1, 2, 3)]
        client = stack.enter_context(client_of_process(**node(0)))
        assert "nvfp4" in client.banner.lower()
        assert "Ranks     4 on 4 machines" in client.banner
        reply = client.post("/v1/completions", json=REQUEST).json()
        assert reply["choices"] == expected["choices"]
        assert reply["speculation"]["by_drafter"][str(head)]["drafted"] >= 7

        endless = REQUEST | {"prompt": PROMPTS[0], "max_tokens": 400, "stream": True}
        with client.stream("POST", "/v1/completions", json=endless) as response:
            events = (line for line in response.iter_lines() if line.startswith("data: {"))
            next(events)
            followers.pop(1).kill()
            *_, last = events
        failure = "rank 2 has died, or its link has broken"
        assert failure in json.loads(last.removeprefix("data: "))["error"]["message"]
        with contextlib.suppress(httpx.TransportError):  # It may have gone already.
            assert client.get("/health").status_code == 503
        for process in (client.process, *followers):
            assert last_words(process) == (f"error: {failure}", 1)


@pytest.mark.parametrize("victim", [0, 1])
def test_an_idle_machine_ends_when_the_other_dies(target, victim):
    flags = [str(target), *ON_CPU_FLAGS, "-tp=2", "--nnodes=2", "--speculation=off"]
    flags += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with (
        running(args=[*SERVE, *flags, "--node-rank=1"]) as follower,
        server_process(*flags, command=SERVE) as leader,
    ):
        processes = [leader.process, follower]
        processes.pop(victim).kill()
        message = f"error: rank {victim} has died, or its link has broken"
        assert last_words(*processes) == (message, 1)
