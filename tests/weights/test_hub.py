import errno
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, file_download

from outrider import LLM, ConfigError, ModelError, SamplingParams
from outrider.backends.cpu.backend import CpuPlatform
from outrider.loading import plan
from outrider.weights.locate import download
from tests.support.checkpoints import edit_json
from tests.support.fake_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tests.support.weight_files import (
    as_lists,
    contents,
    opened,
    some_tensors,
    write_small_gguf,
    write_weights,
)

TENSORS = some_tensors()
WEIGHTS = (".safetensors", ".bin", ".gguf")
GGUF_FILES = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.q6_k.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf"),
    *("m-F16.gguf", "mmproj-F16.gguf", "sub folder/m[1]-IQ2_XS.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"),
]


@pytest.fixture
def publish(hub, tmp_path):
    def publish(tensors=TENSORS, kind="safetensors", files=1):
        folder = tmp_path / "repository"
        if kind == "gguf":
            most = len(tensors) // files if files > 1 else 0
            write_small_gguf(folder / "Q8_0/m-Q8_0.gguf", tensors, 50_000, split_max_tensors=most)
        else:
            write_weights(folder, tensors, kind, files)
        for name in "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json":
            (folder / name).write_text("{}")
        hub.publish(folder)

    return publish


@pytest.fixture
def many_models(hub, tmp_path):
    for name in GGUF_FILES:
        write_small_gguf(tmp_path / "repository" / name, TENSORS)
    hub.publish(tmp_path / "repository")


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("kind", ["safetensors", "zip", "stream", "gguf"])
def test_headers_come_first_then_weights_then_nothing(hub, publish, monkeypatch, kind, files):
    tensors = some_tensors(rows=50_000)
    publish(tensors, kind, files)
    hub.token = "a-test-token"
    remote, twin = opened(REPOSITORY), opened(REPOSITORY)
    assert {n: t.shape for n, t in remote.tensors.items()} == {
        name: tensor.shape for name, tensor in tensors.items()
    }
    assert sum(name.endswith(WEIGHTS) for name, _ in hub.gets) <= 2 * 8 * files
    assert hub.sent(WEIGHTS) / 2 < (3e6 if kind == "gguf" else 1e6)
    assert remote.tensors["last"].floats().tolist() == tensors["last"].tolist()
    assert not any(file.exists() for file in remote.weight_files)

    local = download(remote)
    assert remote.missing_bytes == sum(file.stat().st_size for file in local.weight_files)
    assert remote.path == twin.path == local.path
    assert remote.gguf_metadata == local.gguf_metadata
    hub.requests = 0
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for checkpoint in local, download(twin), opened(REPOSITORY):
            assert checkpoint.missing_bytes == 0
            assert torch.equal(
                torch.tensor(checkpoint.tensors["matrix"].floats()), tensors["matrix"]
            )
    assert hub.requests == 0


@pytest.mark.parametrize("kind", ["safetensors", "stream", "gguf"])
def test_a_server_that_ignores_ranges_is_hung_up_on(hub, publish, kind):
    publish({"first": torch.ones(4), "large": torch.zeros(1 << 18, 32)}, kind)
    hub.heeds_ranges = False
    assert opened(REPOSITORY).tensors["large"].shape == (1 << 18, 32)
    assert hub.sent(WEIGHTS) < 16 << 20


def test_an_archive_on_a_server_that_ignores_ranges(hub, publish):
    publish(tensors := some_tensors(rows=3000), "zip")
    hub.heeds_ranges = False
    assert contents(opened(REPOSITORY)) == as_lists(tensors)


def test_only_the_files_that_are_needed_come(hub, publish, tmp_path):
    write_weights(tmp_path / "repository", TENSORS, "zip")
    publish()
    assert {path.name for path in download(opened(REPOSITORY)).path.iterdir()} == {
        *("config.json", "model.safetensors", "tokenizer_config.json"),
        *("vocab.json", "merges.txt", "added_tokens.json"),
    }


def test_a_template_for_tools_comes_from_its_own_folder(publish, tmp_path):
    template = tmp_path / "repository/additional_chat_templates/tool_use.jinja"
    template.parent.mkdir(parents=True)
    template.write_text("{{ tools }}")
    publish()
    copy = download(opened(REPOSITORY)).path / "additional_chat_templates/tool_use.jinja"
    assert copy.read_text() == "{{ tools }}"


def test_the_revision_that_was_inspected_is_the_one_downloaded(publish):
    publish()
    remote = opened(REPOSITORY)
    publish({"newer": torch.ones(2)})
    assert contents(download(remote)) == as_lists(TENSORS)


def test_another_programs_download_is_used_once_it_is_complete(hub, publish, tmp_path):
    publish()
    folder = download(opened(REPOSITORY)).path
    shutil.rmtree(folder.parents[1] / "trees")
    hub.requests = 0
    assert (opened(REPOSITORY).missing_bytes, hub.requests) == (0, 0)
    (folder / "merges.txt").unlink()
    assert (opened(REPOSITORY).path / "merges.txt").is_file()


@pytest.mark.usefixtures("many_models")
@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k", "m-Q4_K.gguf"),
        (":Q6_K", "m.q6_k.gguf"),
        (":F16", "m-F16.gguf"),
        (":IQ2_XS", "m[1]-IQ2_XS.gguf"),
        (":m[1]-IQ2_XS.gguf", "m[1]-IQ2_XS.gguf"),
        (":b-Q2_K.gguf", "b-Q2_K.gguf"),
    ],
)
def test_a_tag_picks_a_file(tag, file):
    download(opened(f"{REPOSITORY}:BF16"))  # which must not sway the choice
    assert download(opened(REPOSITORY + tag)).path.name == file


@pytest.mark.usefixtures("many_models")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPOSITORY}:Q4", "tagged Q4; .* BF16, F16, IQ2_XS, Q4_K, Q4_K_M, Q6_K_L, a-Q2_K.gguf"),
        (f"{REPOSITORY}:Q2_K", "several Q2_K models; .* a-Q2_K.gguf, b-Q2_K.gguf$"),
        ("owner/other", "not a file, a folder or a repository"),
    ],
)
def test_a_name_that_picks_no_file(name, message):
    with pytest.raises(ModelError, match=message):
        opened(name)


def test_several_models_and_none_is_the_default(hub, tmp_path):
    for tag in "Q8_0", "Q5_0":
        write_small_gguf(tmp_path / "repository" / f"m-{tag}.gguf", TENSORS)
    hub.publish(tmp_path / "repository")
    with pytest.raises(ModelError, match=r"owner/model:TAG with one of Q5_0, Q8_0$"):
        opened(REPOSITORY)


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_gated_repository(hub, publish, kind):
    publish(kind=kind)
    hub.token = "another-token"
    with pytest.raises(ModelError, match=r"is gated: .* HF_TOKEN"):
        opened(REPOSITORY)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "mamba"}, "'mamba'"), ({"hidden_size": 64}, "has shape")],
)
def test_a_model_that_cannot_run_is_refused_before_it_comes(hub, own_copy, changes, message):
    edit_json(own_copy / "config.json", **changes)
    hub.publish(own_copy)
    with pytest.raises(ModelError, match=message):
        LLM(REPOSITORY)
    assert hub.sent(WEIGHTS) < (own_copy / "model.safetensors").stat().st_size / 4


def test_modelopts_own_file_is_fetched_and_can_refuse_a_model_before_it_comes(hub, own_copy):
    (own_copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    hub.publish(own_copy)
    with pytest.raises(ModelError, match="ModelOpt as 'W4A8_AWQ'"):
        LLM(REPOSITORY)
    assert not hub.sent(WEIGHTS)


def test_a_disk_without_room(publish, monkeypatch, tmp_path):
    publish(some_tensors(rows=25_000))
    remote = opened(REPOSITORY)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    with pytest.raises(ModelError, match=f"needs 3 MB in {tmp_path}/cache, where 1 MB is free"):
        download(remote)


def test_a_disk_that_fills_meanwhile(publish, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    publish()
    remote = opened(REPOSITORY)
    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(ModelError, match=r"the disk of .*cache is full"):
        download(remote)


def test_offline_without_the_weights(publish, monkeypatch):
    publish()
    opened(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        opened(REPOSITORY)


def cut_off(hub, monkeypatch, how):
    hub.requests = 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    if how == "unreachable":
        hub.shutdown()
        hub.server_close()
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client retries for 25 s.


@pytest.fixture
def commit(hub, tmp_path):
    """Publishes two quantizations whose only tensor holds the number of the commit."""

    def commit(number):
        for tag in "Q4_K_M", "Q8_0":
            write_small_gguf(
                tmp_path / f"repository/m-{tag}.gguf", {"commit": torch.ones(1) * number}
            )
        hub.publish(tmp_path / "repository")

    return commit


def found(tag):
    checkpoint = opened(REPOSITORY + tag)
    assert not checkpoint.missing_bytes
    return checkpoint.path.name, *contents(checkpoint)["commit"]


@pytest.mark.parametrize("how", ["online", "offline", "unreachable"])
@pytest.mark.parametrize("downloads_other", [False, True])
def test_a_download_outlasts_new_commits(hub, commit, monkeypatch, how, downloads_other):
    commit(1)
    download(opened(f"{REPOSITORY}:Q4_K_M"))
    commit(2)
    other = opened(f"{REPOSITORY}:Q8_0")
    if downloads_other:
        download(other)
    commit(3)
    with pytest.raises(ModelError, match="no GGUF model tagged Q2_K"):
        opened(f"{REPOSITORY}:Q2_K")
    cut_off(hub, monkeypatch, how)
    assert found(":Q4_K_M") == found("") == ("m-Q4_K_M.gguf", 1)
    assert not downloads_other or found(":Q8_0") == ("m-Q8_0.gguf", 2)
    assert hub.requests == 0


def test_a_folder_outlasts_a_new_commit(hub, publish, monkeypatch):
    publish()
    download(opened(REPOSITORY))
    publish({"newer": torch.ones(2)})
    latest = huggingface_hub.resolve_revision(REPOSITORY)
    huggingface_hub.snapshot_download(REPOSITORY, revision=latest, allow_patterns="*.json")
    cut_off(hub, monkeypatch, "offline")
    assert contents(opened(REPOSITORY)) == as_lists(TENSORS)


def test_the_hubs_own_tools_update_a_download_and_see_which_is_in_use(hub, commit):
    def refs():
        [repository] = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
        return {int(each.commit_hash) + 1: each.refs for each in repository.revisions}

    commit(1)
    download(opened(REPOSITORY))
    commit(2)
    download(opened(f"{REPOSITORY}:Q8_0"))
    assert refs()[1] == {"outrider/m-Q4_K_M.gguf"}
    huggingface_hub.snapshot_download(REPOSITORY, revision=max(hub.revisions))
    assert found("") == ("m-Q4_K_M.gguf", 2)
    assert not refs()[1]


@pytest.mark.parametrize("how", ["online", "offline", "unreachable"])
def test_a_commit_that_another_program_fetched_serves_only_without_the_hub(
    hub, commit, monkeypatch, how, caplog
):
    commit(1)
    huggingface_hub.hf_hub_download(REPOSITORY, "m-Q4_K_M.gguf", revision=max(hub.revisions))
    commit(2)
    download(opened(f"{REPOSITORY}:Q8_0"))
    cut_off(hub, monkeypatch, how)
    assert contents(opened(REPOSITORY))["commit"] == [2 if how == "online" else 1]
    assert ("as of the commit" in caplog.text) == (how != "online")


def test_the_only_download_does_not_stand_in_for_the_default(hub, commit, monkeypatch):
    commit(1)
    folder = download(opened(f"{REPOSITORY}:Q8_0")).path.parent
    with monkeypatch.context() as patch:
        cut_off(hub, patch, "offline")
        with pytest.raises(ModelError, match=r"only m-Q8_0\.gguf was downloaded"):
            opened(REPOSITORY)
    shutil.rmtree(folder.parents[1] / "trees")
    assert opened(REPOSITORY).path.name == "m-Q4_K_M.gguf"


def test_an_adapter_in_a_repository_is_refused_unless_a_tag_names_a_model(hub, publish, tmp_path):
    write_small_gguf(tmp_path / "repository/m-Q8_0.gguf", TENSORS)
    (tmp_path / "repository/adapter_config.json").write_text("{}")
    publish()
    with pytest.raises(ModelError, match=r"holds a LoRA adapter \(adapter_config\.json\)"):
        opened(REPOSITORY)
    assert hub.sent(WEIGHTS) == 0
    assert contents(opened(f"{REPOSITORY}:Q8_0")) == as_lists(TENSORS)


def test_an_unreachable_hub_is_one_line(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=r"could not be downloaded: .*refused$"):
        opened(REPOSITORY)


def test_a_gguf_model_is_checked_in_every_way_before_it_is_downloaded(
    hub, target, own_copy, tmp_path, monkeypatch
):
    (repository := tmp_path / "repository").mkdir()
    size = write_gguf(repository / "m-Q8_0.gguf", target).stat().st_size
    write_gguf(repository / "m-Q2_K.gguf", target, edit=lambda writer: writer.add_block_count(3))
    hub.publish(repository)
    (own_copy / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match=r"lacks the tensor blk\.2"):
        LLM(f"{REPOSITORY}:Q2_K")
    with pytest.raises(ModelError, match="not a safetensors file"):
        LLM(f"{REPOSITORY}:Q8_0", draft=own_copy)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "available_memory", lambda: 0)
        with pytest.raises(ConfigError, match="not enough memory"):
            LLM(f"{REPOSITORY}:Q8_0")
    with monkeypatch.context() as patch:
        patch.setattr(CpuPlatform, "start", mock.Mock(side_effect=ConfigError("wrong kernels")))
        with pytest.raises(ConfigError, match="wrong kernels"):
            LLM(f"{REPOSITORY}:Q8_0")
    assert max(sent for _, sent in hub.gets) < size / 2

    params = SamplingParams(max_tokens=8, seed=0)
    with LLM(f"{REPOSITORY}:Q8_0", draft=f"{REPOSITORY}:q8_0") as remote, LLM(target) as local:
        assert remote.generate("the", params).text == local.generate("the", params).text
