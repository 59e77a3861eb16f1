"""Chooses a device, and plans and loads models on it with PyTorch."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import distributions
from itertools import chain
from typing import cast

import torch

from outrider.api.config import Config
from outrider.api.errors import ConfigError, OutriderError, first_line
from outrider.backends.interface import ModelPlan, StepRows, inventory_of
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import longest_reach
from outrider.backends.torch import by_row
from outrider.backends.torch.device import Device, Graphs
from outrider.backends.torch.model_runner import LoadedHead, TorchRunner
from outrider.backends.torch.pages import state_bytes
from outrider.backends.torch.self_check import checked, require_own_kernels_right
from outrider.backends.torch.weights import DTYPES, DeviceWeights, TorchWeightPlan
from outrider.models.ops import Architecture, DraftHead
from outrider.system.machine import processor_name
from outrider.system.progress import format_bytes, stage
from outrider.system.turns import Turns
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

_FLOATS = {"float32": WeightType.F32, "float16": WeightType.F16, "bfloat16": WeightType.BF16}
_BESIDE_PASSES = 256 << 20  # for sampling, RoPE tables and the graphs themselves
# By the least memory of a card, which goes with its speed. Beside decoding, a step of an 8B model
# then takes about three times as long as one without prefill.
_STEP_ROWS = {64 << 30: StepRows(2048, 512), 36 << 30: StepRows(1024, 256), 0: StepRows(512, 128)}
_OLDEST_GPU = (8, 0)  # Triton's


class TorchPlatform:
    def __init__(self, config: Config) -> None:
        self._config, self._place = config, _place_named(config.device)
        self._is_gpu = self._place.type == "cuda"
        usual = "bfloat16" if self._is_gpu and config.quantization != "none" else "float32"
        self._floats = _FLOATS[config.dtype or usual]
        self._int8_kv = config.kv_cache_dtype == "int8"
        self._target: ModelPlan | None = None
        self._peaks: dict[object, int] = {}
        self._name = torch.cuda.get_device_name(self._place) if self._is_gpu else processor_name()

    def plan(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        tensors: Mapping[str, StoredTensor],
        use: Use,
    ) -> ModelPlan:
        inventory, floats = inventory_of(architecture, use), self._floats
        weights = TorchWeightPlan(inventory, tensors, floats, self._config.quantization, use)
        triton = [f"triton {each.version}" for each in distributions(name="triton") if self._is_gpu]
        parts = "torch", torch.__version__, *triton, self._name, weights.type_names, floats.name
        parts += ("int8 kv",) * self._int8_kv
        plan = ModelPlan(
            architecture=architecture,
            checkpoint=checkpoint,
            weights=weights,
            state_bytes=state_bytes(inventory.state, DTYPES[floats], self._int8_kv),
            reach=longest_reach(inventory.state),
            runs_on=self._name,
            arithmetic=re.sub(r"[^\w.+]+", "-", " ".join(parts).lower()),
        )
        self._target = plan if use == "target" else self._target
        return plan

    def device_memory(self) -> int | None:
        if not self._is_gpu:
            return None
        torch.cuda.empty_cache()  # or what closed models have freed would count as taken
        free, total = torch.cuda.mem_get_info(self._place)
        return max(min(free, int(total * self._config.gpu_memory_utilization)) - _BESIDE_PASSES, 0)

    def step_rows(self) -> StepRows:
        if not self._is_gpu:
            return StepRows()
        memory = torch.cuda.get_device_properties(self._place).total_memory
        return next(rows for least, rows in _STEP_ROWS.items() if memory >= least)

    def pass_bytes(self, plan: ModelPlan, rows: int, head: ModelPlan | None = None) -> int:
        if not self._is_gpu:
            return max(rows - self.step_rows().most, 0) * plan.weights.row_bytes
        if (key := (plan.weights, rows, head and head.weights)) not in self._peaks:
            with self._starting_triton():
                from outrider.backends.torch.pass_memory import peak_bytes

                self._peaks[key] = peak_bytes(plan, rows, head)
        # The graphs keep that much, a pass first runs outside them, and its results have a buffer.
        return 3 * self._peaks[key]

    def start(self) -> "TorchBackend":
        device = Device(
            place=self._place, kernels=by_row, pads=False, has_graphs=False, int8_kv=self._int8_kv
        )
        if not self._is_gpu:
            return TorchBackend(device, self._name, self._floats)
        with self._starting_triton(), stage(f"Checking the kernels on {self._name}"):
            from outrider.backends.torch import triton_kernels

            has_graphs = not self._config.enforce_eager
            device = replace(device, kernels=triton_kernels, pads=True, has_graphs=has_graphs)
            device = checked(device, self._floats)
            if plan := self._target:  # whose weights may be a large download
                require_own_kernels_right(
                    device, self._floats, plan.architecture, plan.weights.types
                )
        device = replace(device, has_graphs=device.has_graphs and not Graphs.failed)
        return TorchBackend(device, self._name, self._floats)

    @contextlib.contextmanager
    def _starting_triton(self) -> Iterator[None]:
        try:
            yield
        except OutriderError:
            raise
        except Exception as error:  # Triton's, its C compiler's or the driver's, of any class
            raise ConfigError(
                f"the kernels cannot run on {self._name}: {first_line(error)}; "
                "Triton needs a C compiler and Python's headers, or use --backend cpu"
            ) from error


class TorchBackend:
    def __init__(self, device: Device, name: str, floats: WeightType) -> None:
        self._device, self._name, self._floats = device, name, floats
        self.turns = Turns()
        how = "with graphs" if device.has_graphs else "eager"
        self.summary = self.setup = (
            f"Device    {device.place} ({name}), {floats.name.lower()}, {how}"
        )

    def load(
        self, plan: ModelPlan, capacity: Capacity, head: ModelPlan | None = None
    ) -> TorchRunner:
        with self._explaining_failure([plan, head] if head else [plan], capacity):
            weights, fed = self._uploaded(plan), None
            if head:
                fed = LoadedHead(cast(DraftHead, head.architecture), self._uploaded(head, weights))
            if self._device.place.type == "cuda":
                from outrider.backends.torch.triton_kernels.tuning import tune

                groups = (fed.weights if fed else weights).groups  # A head has its target's too.
                matrices = chain.from_iterable(groups.values())
                with self.turns:  # Another model's steps would spoil the timings.
                    tune(self._device, self._name, matrices, capacity.rows)
            dtype = DTYPES[self._floats]
            return TorchRunner(self._device, plan.architecture, weights, capacity, dtype, fed)

    def close(self) -> None:
        """Do nothing, since tensors are freed with the model runners that hold them."""

    def _uploaded(self, plan: ModelPlan, target: DeviceWeights | None = None) -> DeviceWeights:
        weights = cast(TorchWeightPlan, plan.weights)
        with stage(f"Loading {plan.checkpoint.name} as {weights.type_names}", weights.size) as step:
            return DeviceWeights(weights, self._device.place, step, target)

    @contextlib.contextmanager
    def _explaining_failure(self, plans: list[ModelPlan], capacity: Capacity) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            weights = sum(plan.weights.size for plan in plans)
            state = sum(
                capacity.pages * plan.state_bytes.page
                + capacity.window_pages * plan.state_bytes.window_page
                + capacity.state_checkpoints * plan.state_bytes.checkpoint
                for plan in plans
            )
            raise ConfigError(
                f"{self._device.place} ran out of memory for {format_bytes(weights)} of weights, "
                f"{format_bytes(state)} of KV cache, and a batch of {capacity.rows} "
                "tokens; lower --gpu-memory-utilization or --max-model-len"
            ) from None
        except OutriderError:
            raise
        except Exception as error:  # Triton's, for a shape that the self-check did not have
            raise ConfigError(
                f"{plans[0].checkpoint.name} cannot run on {self._device.place}: "
                f"{first_line(error)}; use --backend cpu"
            ) from error


def _place_named(name: str | None) -> torch.device:
    name = (name or "cuda").lower()
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "this PyTorch has no CUDA"
        if torch.version.cuda:
            cause = f"no GPU was found, or no driver for this PyTorch's CUDA {torch.version.cuda}"
        raise ConfigError(f"{cause}; use --backend cpu")
    index = int(name.removeprefix("cuda").removeprefix(":") or 0)
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(f"there is no {name}: the GPUs here are numbered 0 to {count - 1}")
    if torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        gpu = torch.cuda.get_device_name(index)
        raise ConfigError(f"{gpu} is too old: it needs compute capability 8.0; use --backend cpu")
    try:
        torch.cuda.mem_get_info(index)
    except RuntimeError as error:  # it is full, or another process has it to itself
        raise ConfigError(f"GPU {index} cannot be used: {first_line(error)}") from None
    return torch.device("cuda", index)
