"""Which instruction set is chosen."""

import os
from types import SimpleNamespace

import pytest

from outrider import ConfigError
from outrider.jit import instruction_sets
from outrider.jit.instruction_sets import choose
from tests.support.running import INSTRUCTION_SETS

GENERIC = os.environ.get("NUMBA_CPU_NAME") == "generic"


def test_an_unknown_instruction_set_lists_the_choices():
    with pytest.raises(ConfigError, match=r"'sse' is unknown; choose from .*portable"):
        choose("sse")


@pytest.mark.skipif(not GENERIC, reason="needs a generic target")
def test_a_generic_target_runs_only_the_portable_set():
    assert INSTRUCTION_SETS == ["portable"]
    with pytest.raises(ConfigError, match="does not run on this processor"):
        choose("avx2")


def test_a_set_that_nobody_has_run_must_be_asked_for(monkeypatch):
    monkeypatch.setattr(instruction_sets.numba_config, "CPU_FEATURES", "+avx2,+fma,+f16c,+avxvnni")
    assert (choose(None).name, choose("avx-vnni").name) == ("avx2", "avx-vnni")


@pytest.mark.parametrize(
    ("system", "capabilities", "chosen"),
    [
        ("linux", 1 << 20, "neon-dotprod"),
        ("linux", 0xFF, "portable"),
        ("darwin", 0, "neon-dotprod"),
    ],
)
def test_arms_dot_product_is_found_without_llvm(monkeypatch, system, capabilities, chosen):
    libc = SimpleNamespace(getauxval={16: capabilities}.get)
    monkeypatch.setattr(instruction_sets.numba_config, "CPU_FEATURES", None)
    monkeypatch.setattr(instruction_sets, "get_host_cpu_features", lambda: "+neon")
    monkeypatch.setattr(instruction_sets, "platform", SimpleNamespace(machine=lambda: "aarch64"))
    monkeypatch.setattr(instruction_sets, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(instruction_sets, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    assert choose(None).name == chosen
