"""How the context is fitted to memory."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from outrider import ConfigError
from outrider.api.config import Config
from outrider.loading.memory import Footprint, HybridStateSize, plan_memory
from outrider.loading.plan import footprint_of, plan_load
from tests.support.checkpoints import write_folder
from tests.support.gguf_files import write_gguf
from tests.support.modern import glm5_next
from tests.support.running import TORCH


def plan(available, max_model_len=None, hybrid_states=(), **settings):
    return plan_memory(
        Config(model="m", max_model_len=max_model_len, **settings),
        Footprint(2 * 10**9, 3 * 10**6, hybrid_states, page_bytes_saved_by_int8=1.2 * 10**6),
        available=available,
        model_context=8192,
    )


def test_the_default_context_is_the_largest_that_fits():
    assert plan(20 * 10**9).context == 8192
    tight = plan(3 * 10**9)
    assert tight.context == tight.pages * 16
    assert 0.5 * 10**9 < tight.pages * 3 * 10**6 < 0.7 * 10**9


def test_too_little_memory_names_the_sizes_and_a_context_that_fits():
    with pytest.raises(ConfigError, match=r"weights need 2.00 GB.* 1.00 GB is available"):
        plan(10**9)
    with pytest.raises(ConfigError, match=f"try --max-model-len {plan(3 * 10**9).context},"):
        plan(3 * 10**9, max_model_len=8192)


@pytest.mark.parametrize(
    ("gigabytes", "settings", "advice"),
    [
        (3.9, {}, r"--max-model-len \d+, --kv-cache-dtype int8, or a smaller model"),
        (3.9, {"kv_cache_dtype": "int8"}, r"--max-model-len \d+, or a smaller model"),
        (2.6, {}, r"--max-model-len \d+, or a smaller model"),
        (1, {}, "a smaller model"),
    ],
)
def test_an_8_bit_kv_cache_is_advised_only_if_it_would_fit(gigabytes, settings, advice):
    with pytest.raises(ConfigError, match=f"; try {advice}$"):
        plan(int(gigabytes * 1e9), max_model_len=8192, **settings)


@pytest.mark.parametrize("backend", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)])
@pytest.mark.parametrize("is_latent", [False, True])
def test_an_advised_8_bit_kv_cache_does_fit(tmp_path, monkeypatch, backend, is_latent):
    write = glm5_next.CASES["glm5_next"].write if is_latent else write_folder
    folder = write(tmp_path, num_key_value_heads=4)
    config = Config(model=str(folder), max_model_len=256, draft="none", **backend)
    footprint = footprint_of(config, plan_load(config).target, None)
    available = int(footprint.needed_bytes(256) - 0.05 * footprint.state_bytes(256))
    monkeypatch.setattr("outrider.loading.plan.available_memory", lambda: available)
    with pytest.raises(ConfigError, match="not enough memory") as failure:
        plan_load(config)
    assert ("int8" in str(failure.value)) != is_latent
    with pytest.raises(ConfigError, match="not enough memory") if is_latent else nullcontext():
        plan_load(replace(config, kv_cache_dtype="int8"))


def test_only_flags_that_would_make_the_model_fit_are_advised(tmp_path, monkeypatch):
    def advice(model, missing, **settings):
        config = Config(model=str(model), max_model_len=16, **settings)
        with monkeypatch.context() as patch:
            planned = plan_load(config)
            needed = footprint_of(config, planned.target, planned.draft).needed_bytes(16)
            patch.setattr("outrider.loading.plan.available_memory", lambda: int(needed - missing))
            with pytest.raises(ConfigError, match="not enough memory") as failure:
                plan_load(config)
        return str(failure.value).partition("; try ")[2].removesuffix("a smaller model")

    floats = write_folder(tmp_path / "floats", intermediate_size=2048)
    quantized = write_gguf(tmp_path / "q8_0.gguf", floats)
    assert advice(floats, 10**5) == "--quantization q4_0, or "
    assert advice(floats, 10**8) == advice(floats, 10**5, quantization="q4_0") == ""
    assert advice(quantized, 10**5) == ""
    assert advice(quantized, 10**5, draft=str(floats)) == "--draft none, or "
    assert advice(floats, 10**7, max_step_rows=8192) == "--max-num-batched-tokens 256, or "


def test_a_context_beyond_the_models_own_is_refused():
    with pytest.raises(ConfigError, match="own context of 8192"):
        plan(10**12, max_model_len=8193)


@pytest.mark.parametrize("gigabytes", [2.8, 3.5, 5, 8, 100])
@pytest.mark.parametrize(
    "hybrid", [HybridStateSize(3, 3 * 10**6, 19 * 10**6, 256), HybridStateSize(1024, 10**6, 0, 256)]
)
def test_hybrid_state_and_pages_fit_together_and_hold_one_whole_context(gigabytes, hybrid):
    fitted = plan(int(gigabytes * 1e9), hybrid_states=[hybrid])
    hybrid_bytes = Footprint(0, 0, [hybrid]).hybrid_bytes(fitted.hybrid_sequences, fitted.context)
    assert fitted.pages * 3 * 10**6 + hybrid_bytes < (gigabytes - 2.3) * 1e9
    assert fitted.pages * 16 >= fitted.context
    assert fitted.hybrid_sequences >= {2.8: 1, 3.5: 1, 5: 4, 8: 8, 100: 64}[gigabytes]


def test_small_hybrid_state_comes_before_the_longest_context_and_follows_a_chosen_kv_cache():
    cheap = [HybridStateSize(128, 10**5, 0, 256)]
    tight = plan(4 * 10**9, hybrid_states=cheap)
    assert tight.hybrid_sequences == 64
    assert 4096 < tight.context < plan(4 * 10**9).context
    assert plan(10**11, hybrid_states=cheap, kv_cache_tokens=16384).hybrid_sequences == 16
