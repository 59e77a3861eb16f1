import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import huggingface_hub
import hypothesis
import pytest
import transformers
from huggingface_hub import constants

from outrider.cli.main import main
from outrider.jit import instruction_sets
from outrider.structured_output import constraint
from tests.support.checkpoints import write_folder
from tests.support.fake_hub import FakeHub

transformers.logging.disable_progress_bar()
# Here and in every child, a GPU is used only by a test that asks for one.
os.environ["OUTRIDER_AUTO_GPU"] = "0"
# `make test-generic` runs as on a processor with no vector extensions.
if os.environ.get("OUTRIDER_INSTRUCTION_SET") == "portable":
    instruction_sets.host_features = frozenset
# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A grammar's late answer drops a draft, and no count of drafts may depend on a busy machine.
constraint.OWN_WAIT_SECONDS = 60
# Property tests try the same few cases in every run. PROPERTY_EXAMPLES=N tries N fresh ones.
_EXAMPLES = os.environ.get("PROPERTY_EXAMPLES")
hypothesis.settings.register_profile(
    "outrider",
    max_examples=int(_EXAMPLES or 50),
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("outrider")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Give the run an empty Outrider cache, unless `TEST_CACHE` names a folder to share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    folder = Path(os.environ.get("TEST_CACHE") or folder)
    folder.mkdir(exist_ok=True)
    os.environ["OUTRIDER_CACHE"] = str(folder)
    os.environ["OUTRIDER_HEADS"] = str(own / "no heads")
    os.environ["OLLAMA_MODELS"] = str(own / "no ollama")
    return folder


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("draft"), noise=0.01)


@pytest.fixture
def own_copy(target, tmp_path):
    """Copy the target model's folder, for a test to damage."""
    return shutil.copytree(target, tmp_path / "model")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs a command in this process, and returns its output and error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["outrider", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        try:
            main()
        except SystemExit as failure:
            return capsys.readouterr().out + str(failure)
        return capsys.readouterr().out

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "a-test-token")
        yield server
        server.shutdown()
