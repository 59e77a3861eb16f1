"""`outrider inspect`."""

from outrider.loading import plan
from outrider.weights.tensor import StoredTensor
from tests.support.checkpoints import train_tokenizer, write_folder
from tests.support.families import EXPERTS
from tests.support.gguf_files import write_gguf
from tests.support.heads.cases import CASES


def test_inspect_describes_a_pair_without_reading_a_weight(cli, draft, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "mixture", family="mixtral", **EXPERTS)
    file = write_gguf(tmp_path / "mixture.gguf", folder)
    monkeypatch.setattr(StoredTensor, "rows", None)
    report = cli("inspect", file, "--draft", draft)
    for line in (
        "Architecture  mixtral: 2 layers, hidden size 128, 4 heads of 32 (2 KV), vocabulary 320",
        "Experts       2 of 6 active for each token",
        "Stored as     Q8_0 662 kB, F32 9 kB",
        "Runs as       q5_0",
        "Context       512 tokens",
        "Pair          compatible",
        "too large to help",
        "Fits here     yes, with a context of 512 tokens",
    ):
        assert line in report
    assert "error" not in report


def test_inspect_says_why_a_model_or_a_pair_cannot_run(cli, target, own_copy, monkeypatch):
    train_tokenizer("quite other words " * 9).save(str(own_copy / "tokenizer.json"))
    assert "draft tokens are translated" in cli("inspect", target, "--draft", own_copy)
    (own_copy / "model.safetensors").write_bytes(b"")
    report = cli("inspect", target, "--draft", own_copy)
    assert report.index("Architecture  ") < report.index("not a safetensors file")
    assert "error: " in cli("inspect", target, "--chat-template", "/no/template.jinja")
    monkeypatch.setattr(plan, "available_memory", lambda: 10**6)
    report = cli("inspect", target)
    assert report.index("Memory  ") < report.index("error: not enough memory")


def test_a_model_that_is_too_large_is_described_with_its_own_mtp_layer(cli, tmp_path):
    report = cli(
        "inspect", CASES["glm_moe_dsa mtp"].write(tmp_path, None).path, "--memory-limit=1MB"
    )
    assert "4 heads over 80 cached values, attention to the best 12 tokens" in report
    assert "Draft         the model's own MTP layer" in report
    assert report.index("Memory  ") < report.index("error: not enough memory")
