"""Serves several models from this process."""

import asyncio
import contextlib
import gc

import httpx

from outrider.api.config import Config
from outrider.server.models.catalogue import Catalogue
from outrider.server.models.host import Host
from outrider.server.models.offer import Offer
from outrider.server.models.pool import ModelPool
from tests.support.running import FREE_ROWS, listening


def offer(name, path, **settings):
    settings = {"threads": 1, "controls": FREE_ROWS} | settings
    return Offer(Config(model=str(path), served_model_names=[name], **settings))


@contextlib.contextmanager
def pool_client(*offers, budget=4 * 10**9, scan=None, **settings):
    """An HTTP client of a new server. `client.pool` has its models."""
    with listening(None, **settings) as server:
        pool = ModelPool(Catalogue(offers, scan), Host(budget), server.state.settings)
        with contextlib.closing(pool), httpx.Client(base_url=server.url, timeout=120) as client:
            asyncio.run_coroutine_threadsafe(pool.start(), server.loop).result()
            server.state.open(pool)
            client.pool, client.url = pool, server.url
            try:
                yield client
            finally:
                gc.unfreeze()


def loaded_names(client):
    return {each["name"] for each in client.get("/api/ps").json()["models"]}
