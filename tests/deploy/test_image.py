"""What the Dockerfile installs, run as its user on a read-only root."""

import os
import shutil
import signal

import psutil
import pytest

from tests.deploy.containers import (
    FREE_ROWS,
    LOOPBACK,
    REQUEST,
    WHOLE_REPLY,
    client_of_process,
    drafts_accepted_from,
)
from tests.deploy.image import Image
from tests.deploy.rigs import attempt, output_of
from tests.support.gguf_files import write_gguf

pytestmark = [pytest.mark.deploy_rig, pytest.mark.timeout(1200)]

MAIN, DRAFT = "/models/main.gguf", "/models/small.gguf"
VLLM_FLAGS = ["--speculative-config", f'{{"model": "{DRAFT}", "num_speculative_tokens": 5}}']


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if os.geteuid():
        pytest.fail("debootstrap and chroot need root; -k 'not test_image' leaves them out", False)
    root = tmp_path_factory.mktemp("image")
    root.chmod(0o755)
    yield Image(root, EXTRAS=os.environ.get("EXTRAS", ""))
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def mounts(image, target, draft, tmp_path_factory):
    """Docker starts a named volume as a copy of the image's folder, with its owner."""
    models = tmp_path_factory.mktemp("models")
    models.chmod(0o755)
    write_gguf(models / "main.gguf", target)
    write_gguf(models / "small.gguf", draft)
    return [(models, "/models", "ro"), (image.root / "cache", "/cache", "rw")]


def test_its_user_can_write_the_cache_and_nothing_of_the_programs(image):
    folders = ["/app", "/cache", "/home", "/opt", "/usr"]
    command = image.command("find", *folders, "-writable", "-prune", read_only=False)
    assert output_of(*command).split() == ["/cache"]
    assert attempt(*image.command("sh", "-c", "test -e ~outrider")).returncode == 1


def test_it_has_what_hooks_and_probes_call(image):
    script = "for each in curl grep awk sleep wget outrider; do command -v $each || exit 1; done"
    output_of(*image.command("bash", "--login", "-c", script))


@pytest.mark.parametrize(
    "words",
    [
        [None, MAIN, "--draft", DRAFT],
        ["./llama-server", "-m", MAIN, "-md", DRAFT],
        ["vllm", "serve", MAIN, *VLLM_FLAGS],
        ["python3", "-m", "vllm.entrypoints.openai.api_server", "--model", MAIN, *VLLM_FLAGS],
    ],
    ids=lambda words: words[0] or "entry point",
)
def test_it_serves_and_stops_on_sigterm(image, mounts, words):
    words = words if words[0] else [*image.entry_point, *words[1:]]
    with client_of_process(
        args=image.command(*words, *FREE_ROWS, *LOOPBACK, mounts=mounts)
    ) as http:
        reply = http.post("/v1/completions", json=REQUEST | WHOLE_REPLY).json()
        assert set(psutil.Process(http.process.pid).uids()) == {10001}
        http.process.terminate()
        assert http.process.wait(timeout=60) == 128 + signal.SIGTERM
    assert drafts_accepted_from(reply, DRAFT) > 0
    assert "Cannot write" not in http.banner
    assert any((image.root / "cache/outrider").iterdir())


def test_it_serves_with_nothing_writable_at_all(image, mounts, tmp_path):
    words = [*image.entry_point, MAIN, *LOOPBACK]
    command = image.command(*words, mounts=[mounts[0], (tmp_path, "/cache", "ro")])
    with client_of_process(args=command) as http:
        assert http.post("/v1/completions", json=REQUEST).status_code == 200
        assert "<title>Outrider</title>" in http.get("/").text
    assert "stays in memory" in http.banner
