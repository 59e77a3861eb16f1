"""Which back end runs, on machines that are made to look as if they had a GPU."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from outrider import LLM, ConfigError
from outrider.api.config import Config
from outrider.backends import selection
from outrider.backends.cpu.backend import CpuPlatform
from outrider.loading.plan import plan_load

# Two GPUs, unless it is told of none. It notes each process in which it is started.
_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit(int flags) {
    FILE *log = fopen(getenv("STARTS"), "a");
    fprintf(log, "%d\\n", getpid());
    fclose(log);
    return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0;
}
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
"""


class FakeGpu(CpuPlatform):
    def device_memory(self):
        return 10**9


@pytest.fixture
def machine(monkeypatch):
    """It has a GPU and the extra, until a test says otherwise."""
    machine = SimpleNamespace(gpus=1, modules={"torch", "triton"}, torch="2.13.0", triton="3.7.1")
    machine.platform = mock.Mock(side_effect=FakeGpu)
    backend = SimpleNamespace(TorchPlatform=machine.platform)
    monkeypatch.delenv("OUTRIDER_AUTO_GPU")
    monkeypatch.setitem(sys.modules, "outrider.backends.torch.backend", backend)
    monkeypatch.setattr(selection, "visible_gpus", lambda: machine.gpus)
    monkeypatch.setattr(selection, "find_spec", lambda name: name in machine.modules)
    metadata = SimpleNamespace(version=vars(machine).get, PackageNotFoundError=KeyError)
    monkeypatch.setattr(selection, "metadata", metadata)
    return machine


def chosen(**settings):
    return type(selection.choose_platform(Config(model="m", **settings)))


@pytest.mark.parametrize(
    ("settings", "platform", "idle"),
    [
        ({}, FakeGpu, None),
        ({"dtype": "float16", "threads": 2}, FakeGpu, "--threads"),
        ({"device": "cuda:1", "instruction_set": "portable"}, FakeGpu, "--instruction-set"),
        ({"backend": "torch", "device": "cpu"}, FakeGpu, None),
        ({"device": "cpu", "threads": 2}, CpuPlatform, None),
        ({"instruction_set": "portable", "dtype": "float16"}, CpuPlatform, "--dtype"),
        ({"device": "cpu", "dtype": "float32"}, CpuPlatform, None),
        ({"backend": "cpu", "device": "cuda"}, CpuPlatform, "--device"),
        ({"device": "cpu", "gpu_memory_utilization": 0.5}, CpuPlatform, "--gpu-memory-utilization"),
    ],
)
def test_a_gpu_is_used_unless_a_setting_says_otherwise(machine, caplog, settings, platform, idle):
    assert chosen(**settings) is platform
    said = [message.partition(" (")[0] for message in caplog.messages]
    assert said == ([f"No effect: {idle}"] if idle else [])


@pytest.mark.parametrize("cause", ["no GPU", "the variable"])
def test_torch_is_left_alone_and_nothing_is_said(machine, monkeypatch, caplog, cause):
    if cause == "no GPU":
        machine.gpus = 0
    else:
        monkeypatch.setenv("OUTRIDER_AUTO_GPU", "0")
    assert (chosen(), machine.platform.called, caplog.messages) == (CpuPlatform, False, [])
    assert chosen(device="cuda") is FakeGpu


@pytest.mark.parametrize(
    "lack",
    [{"modules": {"triton"}}, {"modules": {"torch"}}, {"torch": "2.13.0+cpu"}, {"triton": "3.1.0"}],
    ids=str,
)
def test_without_the_extra_a_load_says_once_how_to_get_it(machine, caplog, target, draft, lack):
    vars(machine).update(lack)
    LLM(target, draft=draft, speculation="fixed", threads=1).close()
    [line] = caplog.messages
    assert line.endswith("pip install 'outrider[gpu]'")
    assert not machine.platform.called


def test_an_unusable_gpu_is_an_error_only_if_it_was_asked_for(machine, caplog):
    machine.platform.side_effect = ConfigError("T4 is too old; use --backend cpu")
    assert chosen() is CpuPlatform
    assert caplog.messages == ["Running on the CPU, though there is a GPU: T4 is too old"]
    for asking in ({"backend": "torch"}, {"device": "cuda"}):
        with pytest.raises(ConfigError, match="too old"):
            chosen(**asking)


def test_a_gpu_that_is_too_small_is_named_with_the_way_out(machine, target):
    with pytest.raises(ConfigError, match=r"not enough memory on .*, or --backend cpu$"):
        plan_load(Config(model=str(target), kv_cache_tokens=2**30))


@pytest.mark.parametrize("device", ["tpu", "cuda:x", "", 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ConfigError, match="like cuda:1"):
        Config(model="m", device=device)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a driver")
def test_the_driver_counts_the_gpus_and_is_never_started_in_our_process(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=_DRIVER, text=True, check=True)
    code = """if True:
        import os, sys
        from outrider.backends.gpus import visible_gpus
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        print(os.getpid(), visible_gpus())
        for os.environ["CUDA_VISIBLE_DEVICES"] in ("7", "", "-1"):
            print(visible_gpus())
        assert "torch" not in sys.modules
    """
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "STARTS": str(tmp_path / "starts")}
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    [ours, *counts], starts = output.split(), (tmp_path / "starts").read_text().split()
    assert counts == ["2", "0", "0", "0"]
    assert (len(starts), ours in starts) == (2, False)
