"""A model on a device: its passes, with the weights and the pages that they run on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

import torch

from outrider.backends.model_runner import Capacity, ForwardPass, Slot
from outrider.backends.step import MAX_OUTPUTS, Feed, QueuingPass, StepInput, StepOutput
from outrider.backends.torch.adapters import AdaptedOps, DeviceAdapter, fill_scales
from outrider.backends.torch.device import Device, Graphs
from outrider.backends.torch.fusion import FusingOps, computed
from outrider.backends.torch.logits import DeviceLogits, StepSamples, index_of, sample_on_device
from outrider.backends.torch.pages import Pages, rope_table
from outrider.backends.torch.tables import TableShape, TorchBatchTables
from outrider.backends.torch.weights import DeviceWeights
from outrider.models.adapters import AdapterWeights
from outrider.models.inventory import Inventory
from outrider.models.ops import DRAFT_PASS_ROWS, Architecture, DraftHead, Target
from outrider.models.specs import Rope, SharedKvAttention

# Each shape and set of adapters gets a graph when it first runs. Any beyond these run eagerly.
_MOST_ADAPTER_GRAPHS = 128


class LoadedHead(NamedTuple):
    architecture: DraftHead
    weights: DeviceWeights


class _Results(NamedTuple):
    logits: torch.Tensor
    experts_touched: torch.Tensor


class _QueuedOnDevice(NamedTuple):
    samples: StepSamples
    experts_touched: torch.Tensor

    def output(self) -> StepOutput:
        return StepOutput(self.samples.outputs, float(self.experts_touched))


class FedTokens(NamedTuple):
    """The `tokens`, on the device, that replace the first of each of these `segments`."""

    segments: Sequence[int]
    tokens: torch.Tensor

    @classmethod
    def of(cls, feed: Feed | None) -> "FedTokens | None":
        if not (feed and feed.segments):
            return None
        source = cast(_QueuedOnDevice, feed.source).samples
        return cls(list(feed.segments), source.last_tokens(list(feed.segments.values())))


class _Uses(Inventory):
    """An inventory that also lists the KV caches that are only read."""

    def attend_shared(self, queries: None, shared_kv: SharedKvAttention) -> None:
        self.state[shared_kv.kv_source] = None


def _inventories(
    kind: type[Inventory], architecture: Architecture, head: LoadedHead | None
) -> list[Inventory]:
    return [kind(architecture), *([kind.of_head(head.architecture)] if head else [])]


class TorchPass(ForwardPass, QueuingPass):
    """A forward pass on a device. A step queues all its work, and then waits for it once."""

    def __init__(
        self,
        device: Device,
        architecture: Architecture,
        weights: DeviceWeights,
        pages: Pages,
        rope_tables: Mapping[Rope, torch.Tensor],
        capacity: Capacity,
        head: LoadedHead | None = None,
    ) -> None:
        self._device, self._architecture, self._weights = device, architecture, weights
        self._pages, self._rope_tables, self._fed_head = pages, rope_tables, head
        vocab_size = architecture.vocab_size
        if head:  # whose own table may have less padding
            vocab_size = min(vocab_size, head.architecture.vocab_size)
        largest = device.padded(TableShape(capacity.rows, min(capacity.rows, MAX_OUTPUTS)))
        used = [state for each in _inventories(_Uses, architecture, head) for state in each.state]
        self._tables = TorchBatchTables(capacity, largest.rows, vocab_size, used, device.place)
        self._replays: dict[TableShape, Callable[[], None]] = {}
        self._token_map: torch.Tensor | None = None
        self._most_rows, self._has_adapters = largest.rows, capacity.has_adapters
        self._adapters: list[DeviceAdapter] = []
        self._adapter_replays: dict[tuple[TableShape, tuple[int, ...]], Callable[[], None]] = {}
        with device.current():
            # The largest pass, so that a GPU which is too small says so now.
            first = self._pad_to(largest if device.pads else TableShape(1, 1))
            self._results = self._compute(first)
            if device.has_graphs:
                self._graphs = Graphs()
                for shape in device.shapes(capacity.rows):
                    work = partial(self._compute_in_place, self._pad_to(shape))
                    self._replays[shape] = self._graphs.capture(work)
            elif device.place.type == "cuda":  # so that no request waits for Triton's compiler
                for shape in device.shapes(capacity.rows):
                    self._compute(self._pad_to(shape))
            device.wait()

    def execute_model(self, step: StepInput) -> StepOutput:
        with self._device.current():
            logits, touched = self._launch(step)
            outputs = sample_on_device(step, logits)
        return StepOutput(outputs, float(touched))

    def queue(self, step: StepInput, feed: Feed | None = None) -> _QueuedOnDevice:
        return self.queue_with(step, FedTokens.of(feed))

    def queue_with(self, step: StepInput, fed: FedTokens | None) -> _QueuedOnDevice:
        with self._device.current():
            logits, touched = self._launch(step, fed)
            return _QueuedOnDevice(StepSamples(step.segments, logits), touched)

    def wait(self) -> None:
        self._device.wait()

    def _launch(
        self, step: StepInput, fed: FedTokens | None = None
    ) -> tuple[DeviceLogits, torch.Tensor]:
        """Queue the forward pass, and return its logits and the download of its experts' count."""
        device, batch, readout = self._device, step.segments, step.readout
        shape = self._tables.fill(batch, device.padded)
        if fed:
            firsts = list(accumulate((len(segment.tokens) for segment in batch), initial=0))
            rows = index_of([firsts[segment] for segment in fed.segments], device)
            self._tables.replace_tokens(rows, fed.tokens)
        results = self._run(shape, fill_scales(self._adapters, batch, shape, device))
        touched = device.download(results.experts_touched)
        if readout and readout.tokens is not None and self._token_map is None:
            self._token_map = device.upload(readout.tokens)
        rows_out = results.logits[: sum(segment.outputs for segment in batch)]
        return DeviceLogits(device, rows_out, readout, self._token_map), touched

    def _pad_to(self, shape: TableShape) -> TableShape:
        """Fill the tables with nothing but padding, for a pass that has no batch."""
        return self._tables.fill([], lambda _: shape)

    def _run(self, shape: TableShape, adapters: tuple[int, ...]) -> _Results:
        if not self._replays:
            return self._compute(shape, adapters)
        if (
            replay := self._adapter_replays.get((shape, adapters))
            if adapters
            else self._replays[shape]
        ):
            replay()
        elif len(self._adapter_replays) < _MOST_ADAPTER_GRAPHS:
            work = partial(self._compute_in_place, shape, adapters)
            self._adapter_replays[shape, adapters] = self._graphs.capture(work)  # It also runs it.
        else:
            self._compute_in_place(shape, adapters)
        return self._results

    def _compute_in_place(self, shape: TableShape, adapters: Sequence[int] = ()) -> None:
        """Compute into the one results buffer, so that no graph keeps logits of its own."""
        logits, experts_touched = self._compute(shape, adapters)
        self._results.logits[: shape.outputs].copy_(logits)
        self._results.experts_touched.copy_(experts_touched)

    def _compute(self, shape: TableShape, adapters: Sequence[int] = ()) -> _Results:
        fields = dict(  # noqa: C408 (they are keyword arguments)
            kernels=self._device.kernels,
            dtype=self._pages.dtype,
            pages=self._pages,
            rope_tables=self._rope_tables,
            rows=self._tables.rows(shape),
            lists=self._tables.lists,
        )
        in_use = [self._adapters[id_] for id_ in adapters]
        make_ops = partial(AdaptedOps, in_use) if self._has_adapters else FusingOps
        ops = make_ops(weights=self._weights, **fields)
        if head := self._fed_head:
            logits, states = cast(Target, self._architecture).forward_with_hidden_states(
                ops, head.architecture.aux_layers
            )
            head.architecture.draft_extend(FusingOps(weights=head.weights, **fields), states)
        else:
            logits = self._architecture.forward(ops)
        logits = computed(logits)
        touched = torch.stack(ops.touched).float().mean() if ops.touched else logits.new_zeros(())
        return _Results(logits.float(), touched)


class TorchRunner(TorchPass):
    """A model with its KV cache. With a draft head, the architecture must be a `Target`."""

    def __init__(
        self,
        device: Device,
        architecture: Architecture,
        weights: DeviceWeights,
        capacity: Capacity,
        dtype: torch.dtype,
        head: LoadedHead | None = None,
    ) -> None:
        inventories = _inventories(Inventory, architecture, head)
        state = dict.fromkeys(state for each in inventories for state in each.state)
        pages = Pages(state, capacity, dtype, device.place, device.int8_kv)
        ropes = {rope for each in inventories for rope in each.ropes}
        places = capacity.positions + 1  # an anchor may lie past the last
        rope_tables = {
            each: rope_table(each, places, capacity.short_context).to(device.place)
            for each in ropes
        }
        super().__init__(device, architecture, weights, pages, rope_tables, capacity, head)
        drafting = replace(capacity, rows=DRAFT_PASS_ROWS, has_adapters=False)
        self.head = TorchPass(device, *head, pages, rope_tables, drafting) if head else None
        self.matrices_digest = weights.digest.hexdigest()

    def add_adapter(self, weights: AdapterWeights) -> None:
        with self._device.current():
            adapter = DeviceAdapter.of(weights, self._device, self._pages.dtype, self._most_rows)
        self._adapters.append(adapter)

    def copy_page(self, source: int, destination: int) -> None:
        self._pages.kept.copy(source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        self._pages.windowed.copy(source, destination)

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        self._pages.copy_slot(source, destination)

    def discard_pages(self, pages: Collection[int]) -> None:
        """Keep the memory, since CUDA graphs hold its addresses."""
