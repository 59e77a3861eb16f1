"""`outrider serve` on several machines, each of which is a process on loopback here."""

import contextlib
import json
import subprocess
import sys

import httpx
import pytest
from gguf import GGMLQuantizationType as Type

from tests.backends.torch.parallel.rig import ON_CPU, PROMPTS, free_port
from tests.deploy.containers import LOOPBACK, client_of_process, process_of
from tests.deploy.manifests import PARALLEL_FILES, ROOT, compose_container, compose_service
from tests.support.checkpoints import write_folder
from tests.support.families import GLM
from tests.support.gguf_files import write_gguf
from tests.support.heads.cases import CASES, SELECTOR
from tests.support.running import client_of, server_process
from tests.support.settings import ADAPTIVE_ENVIRONMENT

pytestmark = pytest.mark.torch_backend

SERVE = [sys.executable, "-m", "outrider.cli.container"]
ON_CPU_FLAGS = ["--backend=torch", "--device=cpu", "--max-model-len=500", *LOOPBACK]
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


def test_the_compose_files_serve_a_4_bit_moe_with_dflash2_on_four_machines(tmp_path):
    shape = GLM | {"num_attention_heads": 8, "num_key_value_heads": 4}
    folder = write_folder(tmp_path / "glm", family="glm4_moe", **shape)
    model = write_gguf(tmp_path / "glm.gguf", folder, lambda _: Type.Q4_0)
    block = {"block_size": 8, "target_layer_ids": [0, 1]} | SELECTOR
    head = CASES["dflash2"].write(tmp_path / "head", folder, settings=block).path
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
