"""How the context is fitted to memory."""

import pytest

from outrider import ConfigError
from outrider.api.config import Config
from outrider.loading.memory import Footprint, HybridStateSize, plan_memory


def plan(available, max_model_len=None, hybrid_states=(), **settings):
    return plan_memory(
        Config(model="m", max_model_len=max_model_len, **settings),
        Footprint(weight_bytes=2 * 10**9, page_bytes=3 * 10**6, hybrid_states=hybrid_states),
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
