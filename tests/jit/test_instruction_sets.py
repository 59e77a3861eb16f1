"""Which instruction set is chosen."""

import os
from types import SimpleNamespace

import pytest

from outrider import ConfigError
from outrider.jit import instruction_sets
from outrider.jit.instruction_sets import choose, runnable
from tests.support.running import INSTRUCTION_SETS

GENERIC = os.environ.get("OUTRIDER_INSTRUCTION_SET") == "portable"


@pytest.fixture
def host(monkeypatch):
    """Pretend to be a machine on which LLVM finds these features, or fails if given none."""
    if GENERIC:
        pytest.skip("`make test-generic` replaces the detection of features")

    def pretend(*features, machine="x86_64", system="linux", words=None):
        def detect():
            if not features:
                raise RuntimeError("failed to get host cpu features.")
            return {"avx2": False, "fma": True, "f16c": True} | dict.fromkeys(features, True)

        libc = SimpleNamespace(getauxval=lambda word: (words or {}).get(word, 0))
        for name, stand_in in {
            "binding": SimpleNamespace(get_host_cpu_features=detect),
            "platform": SimpleNamespace(machine=lambda: machine),
            "sys": SimpleNamespace(platform=system),
            "ctypes": SimpleNamespace(CDLL=lambda _: libc),
            "sysctl": lambda name: (words or {}).get(name, ""),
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


AVX512 = "avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl"


@pytest.mark.parametrize(
    ("features", "newest", "established"),
    [
        (("avx2", "avxvnni"), "avx-vnni", "avx2"),
        (AVX512, "avx512-bw", "avx2"),
        ((*AVX512, "avx512vnni", "avxvnni"), "avx512-vnni", "avx512-vnni"),
    ],
)
def test_a_set_on_trial_has_an_established_one_behind_it(host, features, newest, established):
    host(*features)
    assert (runnable()[0].name, choose(None).name) == (newest, established)


DOT_PRODUCT, I8MM = "hw.optional.arm.FEAT_DotProd", "hw.optional.arm.FEAT_I8MM"


@pytest.mark.parametrize(
    ("system", "words", "newest"),
    [
        ("linux", {16: 1 << 20, 26: 1 << 13}, "neon-i8mm"),
        ("linux", {16: 1 << 20 | 1 << 13}, "neon-dotprod"),
        ("linux", {16: 0xFF}, "portable"),
        ("darwin", {DOT_PRODUCT: "1", I8MM: "1"}, "neon-i8mm"),
        ("darwin", {DOT_PRODUCT: "1", I8MM: "0"}, "neon-dotprod"),
    ],
)
def test_arms_extensions_are_found_without_llvm(host, system, words, newest):
    host("neon", machine="arm64" if system == "darwin" else "aarch64", system=system, words=words)
    assert runnable()[0].name == newest
