"""A model on a device: its passes, with the weights and the pages that they run on."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from outrider.backends.model_runner import Capacity
from outrider.backends.step import Batch
from outrider.backends.torch.device import Device, Graphs
from outrider.backends.torch.draws import NoisyDraws
from outrider.backends.torch.ops import TorchOps
from outrider.backends.torch.pages import Pages, rotation_table
from outrider.backends.torch.tables import TableShape, TorchBatchTables
from outrider.backends.torch.weights import DeviceWeights
from outrider.models.inventory import Inventory
from outrider.models.ops import (
    DRAFT_PASS_ROWS,
    Architecture,
    Attention,
    DraftHead,
    Rope,
    SharedKvAttention,
    State,
    Target,
)
from outrider.system.arrays import FloatArray


class LoadedHead(NamedTuple):
    architecture: DraftHead
    weights: DeviceWeights


class _Results(NamedTuple):
    logits: torch.Tensor
    experts_touched: torch.Tensor


class _Uses(Inventory):
    """Its `state` also has each layer that is borrowed from, turned as the borrower turns."""

    def attend_shared(self, queries: None, shared_kv: SharedKvAttention) -> None:
        self.state[replace(shared_kv.kv_source, rotation=shared_kv.rotation)] = None


def _state_of(
    kind: type[Inventory], architecture: Architecture, head: LoadedHead | None
) -> dict[State, None]:
    return kind(architecture).state | (kind.of_head(head.architecture).state if head else {})


class TorchPass:
    """A run sends one table, and waits for the device once."""

    def __init__(
        self,
        device: Device,
        draws: NoisyDraws,
        architecture: Architecture,
        weights: DeviceWeights,
        pages: Pages,
        waves: Mapping[Rope, torch.Tensor],
        capacity: Capacity,
        head: LoadedHead | None = None,
    ) -> None:
        self._device, self._architecture, self._weights = device, architecture, weights
        self._draws, self._pages, self._waves, self._fed_head = draws, pages, waves, head
        vocab_size = architecture.vocab_size
        if head:  # whose own table may have less padding
            vocab_size = min(vocab_size, head.architecture.vocab_size)
        largest = device.padded(TableShape(capacity.rows, capacity.rows))
        used = _state_of(_Uses, architecture, head)
        self._tables = TorchBatchTables(capacity, largest.rows, vocab_size, used, device.place)
        self._replays: dict[TableShape, Callable[[], None]] = {}
        with device.current():
            # The largest pass, so that a GPU which is too small says so now.
            self._results = self._compute(largest if device.pads else TableShape(1, 1))
            if device.has_graphs:
                graphs = Graphs()
                for shape in device.shapes(capacity.rows):
                    self._replays[shape] = graphs.capture(partial(self._compute_in_place, shape))
            device.wait()
        logits = device.on_host(capacity.rows, self._results.logits.shape[1])
        self._fetched = _Results(logits, device.on_host())

    def run(self, batch: Batch) -> FloatArray:
        with self._device.current():
            shape = self._tables.fill(batch)
            results = self._run(self._device.padded(shape))
            logits = self._fetched.logits[: shape.outputs]
            logits.copy_(results.logits[: shape.outputs], non_blocking=True)
            self._fetched.experts_touched.copy_(results.experts_touched, non_blocking=True)
            self._draws.send_for_noise()
            self._device.wait()
        return logits.numpy()

    def experts_touched(self) -> float:
        return float(self._fetched.experts_touched)

    def _run(self, shape: TableShape) -> _Results:
        if not self._replays:
            return self._compute(shape)
        self._replays[shape]()
        return self._results

    def _compute_in_place(self, shape: TableShape) -> None:
        """So that no graph keeps logits of its own."""
        logits, experts_touched = self._compute(shape)
        self._results.logits[: shape.outputs].copy_(logits)
        self._results.experts_touched.copy_(experts_touched)

    def _compute(self, shape: TableShape) -> _Results:
        ops_with = partial(
            TorchOps,
            kernels=self._device.kernels,
            dtype=self._pages.dtype,
            pages=self._pages,
            waves=self._waves,
            rows=self._tables.rows(shape),
            lists=self._tables.lists,
        )
        ops = ops_with(weights=self._weights)
        if head := self._fed_head:
            logits, states = cast(Target, self._architecture).trace(
                ops, head.architecture.aux_layers
            )
            head.architecture.draft_extend(ops_with(weights=head.weights), states)
        else:
            logits = self._architecture.forward(ops)
        touched = torch.stack(ops.touched).float().mean() if ops.touched else logits.new_zeros(())
        return _Results(logits.float(), touched)


class TorchRunner(TorchPass):
    """With a head, the architecture must be a `Target`. `head` is then the pass that drafts."""

    def __init__(
        self,
        device: Device,
        draws: NoisyDraws,
        architecture: Architecture,
        weights: DeviceWeights,
        capacity: Capacity,
        dtype: torch.dtype,
        head: LoadedHead | None = None,
    ) -> None:
        pages = Pages(_state_of(Inventory, architecture, head), capacity, dtype, device.place)
        used = _state_of(_Uses, architecture, head)
        rotations = {each.rotation for each in used if isinstance(each, Attention)}
        places = capacity.positions + 1  # an anchor may lie past the last
        waves = {
            each: rotation_table(each, places, capacity.short_context).to(device.place)
            for each in rotations
        }
        super().__init__(device, draws, architecture, weights, pages, waves, capacity, head)
        drafting = replace(capacity, rows=DRAFT_PASS_ROWS)
        self.head = TorchPass(device, draws, *head, pages, waves, drafting) if head else None
        self.matrices_digest = weights.digest.hexdigest()

    def copy_page(self, source: int, destination: int) -> None:
        self._pages.kept.copy(source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        self._pages.windowed.copy(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        """The pool stays allocated, since graphs hold its addresses."""
