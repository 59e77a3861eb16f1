import httpx
import pytest

from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, listening, serving
from tests.support.speech import make_say


@pytest.fixture(scope="module")
def service(tmp_path_factory, draft):
    """Its context is so long that a reply without a limit does not end by itself."""
    folder = write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)
    settings = {"max_running_requests": 2, "controls": FREE_ROWS, "threads": 1}
    with serving(folder, draft=str(draft), **settings) as service:
        yield service


@pytest.fixture(scope="module")
def url(service):
    with listening(service) as server:
        yield server.url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client


@pytest.fixture
def say(service, monkeypatch):
    return lambda text: make_say(monkeypatch, service.model.tokenizer.pieces, text)


@pytest.fixture
def prompts(service, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, run = [], service.run

    def spy(requests):
        seen.extend(service.model.tokenizer.decode(request.prompt) for request in requests)
        return run(requests)

    monkeypatch.setattr(service, "run", spy)
    return seen
