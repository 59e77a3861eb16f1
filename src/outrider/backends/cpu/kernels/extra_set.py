"""The kernels that few models use, which are compiled only when one of those is loaded."""

from functools import partial

from outrider.backends.cpu.kernels import (
    delta_rule,
    head_rows,
    indexer,
    kv_cache,
    latent_attention,
    ngrams,
    streams,
)
from outrider.backends.cpu.kernels.kv_cache import kv_format
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Kernel


def extra_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    kernels = {each.__name__: Kernel(each) for each in (ngrams.store_tokens, ngrams.hash_ngrams)}
    for generator in (
        streams.stream_coefficients,
        streams.mix_streams,
        head_rows.split_heads,
        head_rows.join_heads,
        indexer.select_pools,
        kv_cache.rotate,
    ):
        kernels[generator.__name__] = Kernel(partial(generator, isa))
    for kv in (kv_format(isa, True), kv_format(isa, False)):
        for on_cache in (
            indexer.pool_keys,
            indexer.store_pool_keys,
            indexer.score_pools,
            latent_attention.attend_latent,
        ):
            kernels[f"{on_cache.__name__}_{kv.name}"] = Kernel(partial(on_cache, kv))
        for step in (delta_rule.store_inputs, delta_rule.gated_delta_rule):
            kernels[f"{step.__name__}_kda_{kv.name}"] = Kernel(partial(step, kv, True))
    return kernels
