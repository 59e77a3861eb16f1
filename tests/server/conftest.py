import httpx
import pytest

from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, listening, serving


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
