import pytest

from tests.bench.test_scripts import run_script
from tests.support.encoders import serving
from tests.support.running import listening


@pytest.mark.parametrize(
    ("model", "flags", "agreement"),
    [("embedder", [], "cosine 1.000000"), ("reranker", ["--rerank"], "6 of 6 ranks")],
)
def test_the_benchmark_compares_servers(model, flags, agreement, request):
    folder = request.getfixturevalue(model)
    with serving(folder) as service, listening(service) as server:
        urls = ["--url", server.url, "--url", f"{server.url}/"]
        sizes = ["--texts", 3, "--rounds", 2]
        result = run_script("embeddings.py", "--model", folder, *urls, *sizes, *flags)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].endswith(agreement)
