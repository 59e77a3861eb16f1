"""Which instruction set is chosen."""

import os
from types import SimpleNamespace

import pytest

from outrider import ConfigError
from outrider.jit import instruction_sets
from outrider.jit.instruction_sets import choose
from tests.support.running import INSTRUCTION_SETS

GENERIC = os.environ.get("OUTRIDER_INSTRUCTION_SET") == "portable"


@pytest.fixture
def host(monkeypatch):
    """Pretend to be a machine on which LLVM finds these features, or fails if given none."""
    if GENERIC:
        pytest.skip("`make test-generic` replaces the detection of features")

    def pretend(*features, machine="x86_64", system="linux", hwcap=0):
        def detect():
            if not features:
                raise RuntimeError("failed to get host cpu features.")
            return {"avx2": False, "fma": True, "f16c": True} | dict.fromkeys(features, True)

        libc = SimpleNamespace(getauxval={16: hwcap}.get)
        for name, stand_in in {
            "binding": SimpleNamespace(get_host_cpu_features=detect),
            "platform": SimpleNamespace(machine=lambda: machine),
            "sys": SimpleNamespace(platform=system),
            "ctypes": SimpleNamespace(CDLL=lambda _: libc),
        }.items():
            monkeypatch.setattr(instruction_sets, name, stand_in)

    return pretend


def test_an_unknown_instruction_set_lists_the_choices():
    with pytest.raises(ConfigError, match=r"'sse' is unknown; choose from .*portable"):
        choose("sse")


@pytest.mark.skipif(not GENERIC, reason="needs `make test-generic`")
def test_a_generic_run_tests_only_the_portable_set():
    assert INSTRUCTION_SETS == ["portable"]


@pytest.mark.parametrize("features", [["sse2"], []], ids=["old", "unknown to LLVM"])
def test_a_processor_without_vector_extensions_gets_the_portable_set(host, features):
    host(*features)
    assert choose(None).name == "portable"
    with pytest.raises(ConfigError, match="does not run on this processor"):
        choose("avx2")


def test_an_unproven_set_must_be_asked_for(host):
    host("avx2", "avxvnni")
    assert (choose(None).name, choose("avx-vnni").name) == ("avx2", "avx-vnni")


@pytest.mark.parametrize(
    ("system", "hwcap", "chosen"),
    [
        ("linux", 1 << 20, "neon-dotprod"),
        ("linux", 0xFF, "portable"),
        ("darwin", 0, "neon-dotprod"),
    ],
)
def test_arms_dot_product_is_found_without_llvm(host, system, hwcap, chosen):
    host("neon", machine="aarch64", system=system, hwcap=hwcap)
    assert choose(None).name == chosen
