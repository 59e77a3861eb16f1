"""Plans and loads a model that embeds or reranks. Every check comes before a large download."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import ConfigError, ModelError
from outrider.backends.cpu.backend import CpuBackend, CpuPlatform
from outrider.backends.cpu.encoder_lane import bytes_per_token
from outrider.backends.interface import Backend, ModelPlan, Platform
from outrider.backends.model_runner import Capacity
from outrider.backends.pooling import Lane
from outrider.backends.selection import choose_platform
from outrider.loading.memory import hybrid_state_size_of
from outrider.models.pooling.encoder import Encoder
from outrider.models.pooling.model import (
    PoolingModel,
    build_pooling_model,
    require_known_architecture,
)
from outrider.models.pooling.task import ModelTask, PoolingTask, chosen_task
from outrider.system.arrays import FloatArray, ceil_div
from outrider.system.machine import available_memory
from outrider.system.progress import format_bytes
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.weights.adapters.locate import is_downloaded_adapter
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import download, open_checkpoint
from outrider.worker.decoder_lane import DecoderLane
from outrider.worker.model_worker import ModelWorker

_LANE_GROWTH = 8
_TOKENIZER_BYTES_PER_TOKEN = 1000
# A default context takes at most this share of the memory beside the weights, unless it is short.
_CONTEXT_SHARE, _SHORT_CONTEXT = 0.25, 512
_HYBRID_SEQUENCES = 8


@dataclass(frozen=True, kw_only=True)
class PoolingPlan:
    """Says what will be loaded. An encoder runs on the CPU, whatever the config's `platform` is."""

    config: Config
    model: PoolingModel
    plan: ModelPlan
    tokenizer: Tokenizer
    context: int
    # It is called only when needed, since finding a GPU is slow and an encoder has no use for one.
    find_platform: Callable[[], Platform]

    @property
    def platform(self) -> Platform:
        return self.find_platform()

    @property
    def own_platform(self) -> Platform:
        return _own_platform(self.config, self.model, self.find_platform)

    @property
    def task(self) -> PoolingTask:
        return self.model.task

    @property
    def dimensions(self) -> int:
        most = self.model.dimensions
        return min(self.model.settings.dimensions or most, most)

    @property
    def normalizes(self) -> bool:
        asked = self.config.normalize_embeddings
        return self.model.settings.normalize if asked is None else asked

    @property
    def lane_tokens(self) -> list[int]:
        """List the size of each lane. The first is that of a batch, and the last fits any text."""
        batch = self.own_platform.step_rows().resized(self.config.max_step_rows).most
        longer = {min(size, self.context) for size in (_LANE_GROWTH * batch, self.context)}
        return [batch, *sorted(size for size in longer if size > batch)]

    @property
    def rows(self) -> int:
        """Return the most tokens in a pass. A decoder's has all layers, and so gets fewer."""
        step = self.own_platform.step_rows().resized(self.config.max_step_rows)
        is_short = isinstance(self.model.network, Encoder) or self.config.max_step_rows
        return step.most if is_short else step.beside_decoding

    @property
    def needed_bytes(self) -> int:
        network, weights, lanes = self.model.network, self.plan.weights, self.lane_tokens
        fixed = weights.size + _TOKENIZER_BYTES_PER_TOKEN * len(self.tokenizer.pieces)
        buffers = 2 * self.rows * (weights.row_bytes - 4 * network.vocab_size)  # with no logits
        if isinstance(network, Encoder):
            return fixed + len(lanes) * buffers + sum(lanes) * bytes_per_token(network)
        capacity, sizes = self.capacity(), self.plan.state_bytes
        state = capacity.pages * sizes.page + capacity.window_pages * sizes.window_page
        state += capacity.state_checkpoints * sizes.checkpoint
        return fixed + max(buffers, self.own_platform.pass_bytes(self.plan, self.rows)) + state

    def capacity(self) -> Capacity:
        """Size a decoder's KV cache, for a whole batch in each lane."""
        network = self.model.network
        assert not isinstance(network, Encoder)
        capacity = Capacity(
            rows=self.rows,
            positions=self.context,
            pages=sum(ceil_div(tokens, PAGE_TOKENS) for tokens in self.lane_tokens),
            short_context=min(network.config.short_context, self.context),
        )
        if not (hybrid := hybrid_state_size_of(self.plan, self.rows)):
            return capacity
        pages, saved = hybrid.slots(_HYBRID_SEQUENCES, self.context)
        return replace(capacity, window_pages=pages, state_checkpoints=saved, reach=hybrid.reach)

    def downloaded(self) -> "PoolingPlan":
        if not self.plan.checkpoint.missing_bytes:
            return self
        checkpoint = download(self.plan.checkpoint)
        whole = _plan(self.config, checkpoint, self.task, self.tokenizer, self.find_platform)
        return replace(whole, context=self.context)

    def summary(self) -> list[str]:
        weights, model = self.plan.weights, self.model
        task = "reranking"
        if self.task == "embed":
            length = "normalized" if self.normalizes else "not normalized"
            task = (
                f"embedding in {self.dimensions:,} dimensions ({model.pooling} pooling, {length})"
            )
        prompts = ", ".join(name for name, text in model.settings.prompts.items() if text)
        return [
            f"Model     {self.config.model} ({weights.type_names}, {format_bytes(weights.size)})",
            f"Task      {task}",
            *([f"Prompts   {prompts}"] if prompts else []),
            f"Context   {self.context:,} tokens a text",
        ]


@dataclass(frozen=True, kw_only=True)
class LoadedPooling:
    config: Config
    plan: PoolingPlan
    backend: Backend
    lanes: Sequence[Lane]
    head: Callable[[FloatArray], FloatArray]
    close: Callable[[], None]


def task_of(config: Config) -> ModelTask:
    """Say what a model is for. One that cannot be opened generates, and its load will say why."""
    if config.task and config.task != "pooling":
        return config.task
    if is_downloaded_adapter(config.model):  # To open it as a model would ask the hub.
        return "generate"
    try:
        return chosen_task(_open(config), config.task)
    except ModelError:
        return "embed" if config.task else "generate"


def plan_pooling(config: Config) -> PoolingPlan:
    checkpoint = _open(config)
    task = chosen_task(checkpoint, config.task or "pooling")
    assert task != "generate"
    require_known_architecture(checkpoint)
    if config.adapters or config.enable_lora or config.tensor_parallel_size > 1:
        what = "LoRA adapters" if config.tensor_parallel_size == 1 else "tensor parallelism"
        raise ConfigError(f"{config.model} embeds or reranks, which cannot be done with {what}")
    if checkpoint.is_gguf:
        tokenizer = load_gguf_tokenizer(checkpoint.name, checkpoint.gguf_metadata)
    else:
        tokenizer = load_folder_tokenizer(checkpoint.path)
    find_platform = cache(partial(choose_platform, config))
    return _fitted(_plan(config, checkpoint, task, tokenizer, find_platform))


def load_pooling(
    config: Config, plan: PoolingPlan, backend: Backend | None = None
) -> LoadedPooling:
    """Download, and load onto a shared `backend` if that can run the model, or else its own."""
    network, lanes = plan.model.network, list[Lane]()
    with ExitStack() as cleanup:
        if not backend or (isinstance(network, Encoder) and not isinstance(backend, CpuBackend)):
            backend = plan.own_platform.start()
            cleanup.callback(backend.close)
        plan = plan.downloaded()
        if isinstance(network, Encoder):
            assert isinstance(backend, CpuBackend)
            lanes += backend.load_encoder(plan.plan, plan.lane_tokens, plan.rows)
        else:
            runner = backend.load(plan.plan, capacity := plan.capacity())
            worker = ModelWorker(runner, capacity, network.vocab_size)
            lanes += (DecoderLane(worker, tokens) for tokens in plan.lane_tokens)
        layers = [dense.load() for dense in plan.model.head]
        return LoadedPooling(
            config=config,
            plan=plan,
            backend=backend,
            lanes=lanes,
            head=lambda state: reduce(lambda x, layer: layer(x), layers, state),
            close=cleanup.pop_all().close,
        )


def _open(config: Config) -> Checkpoint:
    return open_checkpoint(config.model, check_config=lambda _name, _fields: None)


def _own_platform(config: Config, model: PoolingModel, find: Callable[[], Platform]) -> Platform:
    return CpuPlatform(config) if isinstance(model.network, Encoder) else find()


def _plan(
    config: Config,
    checkpoint: Checkpoint,
    task: PoolingTask,
    tokenizer: Tokenizer,
    find_platform: Callable[[], Platform],
) -> PoolingPlan:
    rerank_template = checkpoint.gguf_metadata.get("tokenizer.chat_template.rerank")
    templates = f"{tokenizer.chat_template} {rerank_template}"
    model = build_pooling_model(checkpoint, task, config.pooling, tokenizer.token_named, templates)
    positions = model.network.max_positions
    context = min(model.settings.max_length or positions, positions)
    if config.max_model_len and config.max_model_len <= positions:  # or it is meant for others
        context = config.max_model_len
    platform = _own_platform(config, model, find_platform)
    return PoolingPlan(
        config=config,
        model=model,
        plan=platform.plan(model.network, checkpoint, model.tensors, "target"),
        tokenizer=tokenizer,
        context=context,
        find_platform=find_platform,
    )


def _fitted(plan: PoolingPlan) -> PoolingPlan:
    """Halve a default context until it leaves room for other models, and check the memory."""
    config, weights = plan.config, plan.plan.weights.size
    on_device = plan.own_platform.device_memory()
    available = config.memory_limit or (available_memory() if on_device is None else on_device)
    roomy = weights + _CONTEXT_SHARE * (available - weights)
    shortest = plan.context if plan.context == config.max_model_len else _SHORT_CONTEXT
    while plan.context > shortest and plan.needed_bytes > roomy:
        plan = replace(plan, context=max(plan.context // 2, _SHORT_CONTEXT))
    if plan.needed_bytes > available:
        raise ConfigError(
            f"not enough memory: {config.model} needs {format_bytes(plan.needed_bytes)} for texts "
            f"of {plan.context:,} tokens, but {format_bytes(available)} is available; "
            "try a lower --max-model-len, or a smaller model"
        )
    return plan
