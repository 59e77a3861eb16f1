import pytest

from tests.support.checkpoints import write_folder


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    """Its context is so long that a reply without a limit does not end by itself."""
    return write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)
