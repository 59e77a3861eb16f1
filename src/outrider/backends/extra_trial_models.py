"""Made-up models for the ops that few models use, whose kernels the others never compile."""

from dataclasses import replace
from functools import partial

from outrider.api.config import PAGE_TOKENS
from outrider.backends.trial_models import CHUNK
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture, Ops, Tensor
from outrider.models.specs import (
    DeltaRule,
    Experts,
    HiddenStateCache,
    HyperConnection,
    Indexer,
    LatentAttention,
    Matrix,
    NgramHashes,
    Rope,
    Routing,
    Vector,
)


class ChannelDecay:
    """Tests KDA, on heads that fill their vectors and on heads that end inside one."""

    vocab_size, max_positions = 64, 2 * PAGE_TOKENS + 7

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x, results = ops.scale(ops.embed(Matrix("a", self.vocab_size, 64)), 16.0), []
        for layer, size in enumerate([32, 10]):
            rule = DeltaRule(
                layer=layer,
                key_heads=4,
                value_heads=4,
                key_size=size,
                value_size=size,
                length=4,
                convolution=Vector(f"taps {layer}", 12 * size * 4),
                decay=Vector(f"decay {layer}", 4),
                forgetting_bias=Vector(f"bias {layer}", 4 * size),
                lower_bound=-1.5,
            )
            widths = {"inputs": 12 * size, "forgetting": 4 * size, "writing": 4}
            matrices = (Matrix(f"{name} {layer}", width, 64) for name, width in widths.items())
            inputs, forgetting, writing = ops.linears(x, *matrices)
            results.append(ops.gated_delta_rule(inputs, ops.scale(forgetting, 8.0), writing, rule))
        return ops.output_rows(ops.linear(ops.concat(*results), Matrix("b", 64, 4 * (32 + 10))))


class Streams:
    """Tests hyper-connections, on streams that may end inside a vector, and clamped SwiGLU."""

    vocab_size, max_positions = 40, 19

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        streams = ops.scale(ops.embed(Matrix("a", self.vocab_size, 192)), 16.0)
        for count, iterations in (4, 20), (3, 2):
            width, size = 192 // count, count * (count + 2)
            connection = HyperConnection(
                streams=count,
                iterations=iterations,
                epsilon=0.01,
                base=Vector(f"base {count}", size),
                scales=Vector(f"scales {count}", 3),
            )
            logits = ops.linear(streams, Matrix(f"logits {count}", size, 192, role="sensitive"))
            coefficients = ops.stream_coefficients(ops.scale(logits, 4.0), connection)
            x = ops.read_streams(streams, coefficients, count)
            gate, up, down = (Matrix(f"{name} {count}", width, width) for name in "xyz")
            if count == 4:
                gates, ups = ops.linears(x, gate, up)
                x = ops.linear(ops.activate(gates, "silu", ups, limit=1.5), down)
            else:
                gate, up, down = (replace(matrix, experts=2) for matrix in (gate, up, down))
                experts = Experts(
                    routing=Routing(experts=2, chosen=2),
                    bias=None,
                    gate=gate,
                    up=up,
                    down=down,
                    activation="silu",
                    limit=2.5,
                )
                x = ops.moe(x, ops.linear(x, Matrix("router", 2, width)), experts)
            streams = ops.write_streams(streams, x, coefficients, count)
        return ops.linear(ops.output_rows(streams), Matrix("b", self.vocab_size, 192))


class SparseLatents:
    """Tests indexers and MLA, over selections of less than one chunk and of more.

    The indexers see only the tokens, which repeat. So two scores either tie exactly, or are too far
    apart for rounding to swap them. The latents also see the positions, which shows who won a tie.
    """

    vocab_size, max_positions = 24, CHUNK + 39

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        embedded = partial(_embedded, ops, self.vocab_size)
        x = ops.scale(ops.embed_positions(Matrix("p", self.max_positions, 64), 0), 8.0)
        results = []
        shapes = [(4, 3, 32, 64, 32), (2, 35, 20, 40, 12)]
        keys = ["keys 543", "keys 252"]  # A name is a seed. These keep the scores 0.6% apart.
        for layer, (pool_size, chosen_pools, index_size, latent_size, head) in enumerate(shapes):
            indexer = Indexer(
                layer=layer,
                heads=3,
                head_size=index_size,
                pool_size=pool_size,
                chosen_pools=chosen_pools,
                gate_bias=Vector(f"gate bias {layer}", pool_size * index_size),
            )
            selection = ops.select_positions(
                embedded(f"index queries {layer}", 3 * index_size),
                embedded(f"head weights {layer}", 3),
                embedded(keys[layer], index_size),
                embedded(f"gates {layer}", index_size),
                indexer,
            )
            queries, latents = ops.linears(
                x, Matrix(f"q {layer}", 4 * head, 64), Matrix(f"kv {layer}", latent_size, 64)
            )
            queries = ops.linear_heads(queries, Matrix(f"k {layer}", latent_size, head, experts=4))
            attention = LatentAttention(layer=layer, heads=4, latent_size=latent_size, scale=0.2)
            mixed = ops.attend_latent(queries, latents, selection, attention)
            results.append(
                ops.linear_heads(mixed, Matrix(f"v {layer}", head, latent_size, experts=4))
            )
        output = Matrix("b", self.vocab_size, 4 * (32 + 12))
        return ops.output_rows(ops.linear(ops.concat(*results), output))


class DenseLatents:
    """Tests MLA with RoPE over two chunks, and as a draft head has it, without position 0."""

    vocab_size, max_positions = 24, CHUNK + 8

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        embedded = partial(_embedded, ops, self.vocab_size)
        rope, results = Rope((0.5, 0.1, 0.02), amplitude=1.2), []
        keys = ops.rotate(embedded("keys", 6), rope, 6)
        key_queries = ops.rotate(embedded("key queries", 3 * 6), rope, 6)
        plain = LatentAttention(layer=0, heads=3, latent_size=40, scale=0.2, key_size=6)
        for layer in plain, replace(plain, layer=1, first=1):
            queries, latents = embedded("queries", 3 * 40), embedded(f"latents {layer.layer}", 40)
            results.append(ops.attend_latent(queries, latents, None, layer, key_queries, keys))
        return ops.output_rows(ops.linear(ops.concat(*results), Matrix("b", self.vocab_size, 240)))


class EarlierRows:
    """Tests hashed n-grams, earlier hidden states, and one KV head under an indexer with no gates.

    The indexer sees only the tokens, as those of `SparseLatents` do.
    """

    vocab_size, max_positions = 24, 2 * PAGE_TOKENS + 7

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        embedded = partial(_embedded, ops, self.vocab_size)
        hashes = NgramHashes(
            layer=0,
            multipliers=(3**36, 5**25, 7**20),
            sizes=(11, 13, 17, 19),
            offsets=(0, 11, 24, 41),
            boundary=5,
        )
        x = ops.scale(ops.embed_ngrams(Matrix("n-grams", 60, 10), hashes), 8.0)
        ops.store_hidden(x, earlier := HiddenStateCache("x", 40, reach=9))
        x = ops.activate(ops.load_hidden(earlier, 9), "root_sigmoid", x)
        keys = ops.activate(ops.load_hidden(earlier, 2), "identity", x)
        keys = ops.rotate(keys, Rope((0.5,) * 4), 40, shift=-3)
        indexer = Indexer(layer=0, heads=3, head_size=10, pool_size=4, chosen_pools=3)
        index_queries, index_keys = embedded("index queries", 30), embedded("keys", 10)
        selection = ops.select_positions(index_queries, None, index_keys, None, indexer)
        layer = LatentAttention(layer=0, heads=2, latent_size=40, scale=0.3, key_size=40, first=1)
        mixed = ops.attend_latent(None, x, selection, layer, embedded("queries", 80), keys)
        return ops.output_rows(ops.linear(mixed, Matrix("b", self.vocab_size, 80)))


EXTRA_TRIALS = ChannelDecay, Streams, SparseLatents, DenseLatents, EarlierRows


def uses_extra_ops(model: Architecture) -> bool:
    return any(isinstance(state, LatentAttention) for state in Inventory(model).state)


def _embedded(ops: Ops[Tensor], vocab_size: int, name: str, width: int) -> Tensor:
    return ops.scale(ops.embed(Matrix(name, vocab_size, width)), 8.0)
