import pytest


@pytest.fixture(autouse=True)
def by_row_patch(monkeypatch):
    from outrider.backends.torch import by_row
    from tests.backends.torch.parallel.by_row_patch import patched

    for name, function in patched().items():
        monkeypatch.setattr(by_row, name, function)
