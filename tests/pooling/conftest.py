import shutil

import pytest

from tests.support.encoders import write_encoder


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), "rerank")


@pytest.fixture
def own_embedder(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "embedder")
