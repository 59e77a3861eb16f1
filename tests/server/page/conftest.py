import pytest

from tests.support.running import serving


@pytest.fixture(scope="module")
def speculating(target, draft):
    """Every guess is verified, so there are drafts to show however busy the machine is."""
    with serving(target, draft=str(draft), speculation="fixed", threads=1) as service:
        yield service
