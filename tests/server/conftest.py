import threading

import httpx
import pytest

from outrider.server.listener import HttpServer, listen, url_of
from tests.support.checkpoints import write_folder
from tests.support.running import FREE_ROWS, serving


@pytest.fixture(scope="module")
def service(tmp_path_factory, draft):
    """Its context is so long that a reply without a limit does not end by itself."""
    folder = write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)
    with serving(folder, draft=str(draft), max_running_requests=2, controls=FREE_ROWS) as service:
        yield service


@pytest.fixture(scope="module")
def url(service):
    with listen("127.0.0.1", 0) as listener:
        server = HttpServer(service)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield url_of(listener)
        server.should_exit = True
        thread.join()


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client
