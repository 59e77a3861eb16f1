"""Every block of code in the manual is run, or checked as far as it can be here."""

from dataclasses import replace

import pytest
import yaml
from huggingface_hub import constants

from outrider.bench.workloads import read_workloads
from tests.deploy.manifests import DEPLOY, documents
from tests.docs import programs
from tests.docs.manual import PAGES, Block, blocks
from tests.docs.shell import commands_in
from tests.docs.stand_ins import StandIns
from tests.support.ollama_store import write_ollama_model
from tests.support.running import FREE_ROWS, client_of

BLOCKS = [block for page in PAGES for block in blocks(page)]
# What the reader is expected to have set.
VARIABLES = {
    "REGISTRY": "registry.example",
    "HF_TOKEN": "a-token",
    "AIBRIX_GATEWAY": "http://gateway.example",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, target, draft):
    return StandIns(tmp_path_factory.mktemp("stand-ins"), target, draft)


@pytest.fixture(scope="module")
def http(target, draft):
    with client_of(target, draft=str(draft), controls=FREE_ROWS) as client:
        yield client


@pytest.fixture
def try_out(stand_ins, http, tmp_path, monkeypatch):
    """In a folder of its own. A model that has no stand-in is an error, and not a download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def run(block):
        assert block.language in LANGUAGES, f"no check is known for a block of {block.language!r}"
        stand_ins.furnish(tmp_path, block.text)
        if block.page.endswith("ollama.md"):  # Its reader has downloaded a model with Ollama.
            monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
            write_ollama_model(tmp_path / "ollama", "tiny", stand_ins.target_file)
        LANGUAGES[block.language](block, tmp_path, http)

    return run


def script(block, folder, http):
    for command in commands_in(block.text, folder, VARIABLES):
        programs.check(command, str(http.base_url))


def program(block, folder, http):
    exec(compile("\n" * block.line + block.text, block.page, "exec"), {"__name__": "__main__"})


def manifest_or_config(block, folder, http):
    shown = yaml.safe_load(block.text)
    if "kind" in shown:
        objects = [each for path in DEPLOY.iterdir() for each in documents(path)]
        assert any(is_excerpt(shown, each) for each in objects), "deploy/ has no such manifest"
    else:
        (folder / "config.yaml").write_text(block.text)
        script(replace(block, text="outrider serve --config config.yaml"), folder, http)


def reply(block, folder, http):
    """Its fields are those of a real reply or error, whatever their values."""
    bodies = [{"prompt": "the rider rides " * 4, "seed": 1}, {"prompt": "the", "n": -1}]
    real = [http.post("/v1/completions", json=body).json() for body in bodies]
    shown = fields_of(yaml.safe_load(block.text))
    assert any(shown <= fields_of(each) for each in real), "no reply has these fields"


def prompts(block, folder, http):
    (path := folder / "shown.jsonl").write_text(block.text)
    [workload] = read_workloads([path], count=100)
    assert len(workload.prompts) == len(block.text.splitlines())


LANGUAGES = {
    "sh": script,
    "python": program,
    "yaml": manifest_or_config,
    "json": reply,
    "jsonl": prompts,
}


def is_excerpt(part, whole):
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and is_excerpt(part[key], whole[key]) for key in part)
    if isinstance(part, list) and isinstance(whole, list):
        rest = iter(whole)
        return all(any(is_excerpt(item, each) for each in rest) for item in part)
    return part == whole


def fields_of(value, path=()):
    """The keys of `by_drafter` and `stood_down` are data, and no fields."""
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, path)}
    if not isinstance(value, dict) or path[-1:] in [("by_drafter",), ("stood_down",)]:
        return {path}
    return {field for key, item in value.items() for field in fields_of(item, (*path, key))}


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_works(block, try_out):
    try_out(block)


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("toml", "a = 1", "no check is known"),
        ("sh", "wget example", "no check is known"),
        ("sh", "echo $UNEXPLAINED", "unbound variable"),
        ("sh", "outrider serve MODEL --drafts MODEL", "--drafts"),
        ("sh", "outrider serve owner/unknown", "HF_HUB_OFFLINE"),
        ("sh", "curl http://127.0.0.1:8000/v1/completions -d '{\"n\": -1}'", "400"),
        ("sh", "python benchmarks/calibration.py log --unheard-of", "--unheard-of"),
        ("sh", "make tests", "tests"),
        ("sh", "kubectl apply -k deploy/llmaz", "kustomization"),
        ("yaml", "kind: Playground\nspec: {replicas: 7}", "no such manifest"),
        ("json", '{"timings": {"drafts": 1}}', "no reply"),
    ],
)
def test_a_wrong_block_fails(language, text, complaint, try_out):
    with pytest.raises(AssertionError, match=complaint):
        try_out(Block("page.md", 1, language, text))
