"""What a step brings from the device to the host, counted on CPU tensors."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.backends.torch import by_row, tables
from outrider.backends.torch.device import Device
from outrider.backends.torch.model_runner import TorchPass
from outrider.sequence.request import EngineRequest
from tests.support.checkpoints import write_folder
from tests.support.heads.cases import CASES, TARGET_LAYERS
from tests.support.running import FREE_ROWS, TORCH, engine_of, loaded, random_tokens

pytestmark = pytest.mark.torch_backend

# On CPU tensors the kernels are loops in Python, and the batch table is staged on the host.
EXEMPT = (TorchPass, "_run"), (by_row, "gumbel"), (tables.TorchBatchTables, "fill")
LOGITS_BYTES = 300 * 4  # One row of the tiny vocabulary.
CONTROLS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.5, "top_k": 50, "min_tokens": 5},
    "logprobs": {"temperature": 1, "logprobs": 2, "logit_bias": {7: 1.0}},
    "penalties": {"temperature": 0.8, "presence_penalty": 1},
}


class Transfers(TorchFunctionMode):
    """Counts downloads, and fails on any other way of reading a tensor on the host."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")

    def __init__(self):
        super().__init__()
        self.downloaded, self.exempt = [], False

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function.__name__ in self.READS and not self.exempt:
            assert not arguments[0].numel() or any(arguments[0] is t for t in self.downloaded)
        return function(*arguments, **named or {})

    def exempting(self, function):
        def exempt(*arguments):
            self.exempt = True
            try:
                return function(*arguments)
            finally:
                self.exempt = False

        return exempt


@contextlib.contextmanager
def counted():
    transfers, download = Transfers(), Device.download

    def noted(device, tensor):
        transfers.downloaded.append(download(device, tensor))
        return transfers.downloaded[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Device, "download", noted))
        for owner, name in EXEMPT:
            stack.enter_context(
                mock.patch.object(owner, name, transfers.exempting(getattr(owner, name)))
            )
        transfers.waits, transfers.passes = (
            stack.enter_context(
                mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            )
            for owner, name in ((Device, "wait"), (TorchPass, "_launch"))
        )
        yield stack.enter_context(transfers)


@pytest.fixture(scope="module", params=["model", "eagle3", "dflash", "dflash2"])
def model(request, target, draft, tmp_path_factory):
    if request.param != "model":
        target = write_folder(tmp_path_factory.mktemp("deep"), num_hidden_layers=TARGET_LAYERS)
        draft = CASES[request.param].write(tmp_path_factory.mktemp("head"), target).path
    settings = {"speculation": "fixed", "max_draft_tokens": 3, "controls": FREE_ROWS}
    with loaded(target, draft=str(draft), lookup=False, **TORCH, **settings) as model:
        yield model, request.param


@pytest.mark.parametrize("controls", CONTROLS)
def test_a_step_downloads_samples_and_no_logits(model, controls):
    model, drafter = model
    engine, outputs = engine_of(model), []
    params = SamplingParams(max_tokens=8, ignore_eos=True, **CONTROLS[controls])
    request = EngineRequest(random_tokens(5), params, Options(choices=2, prompt_logprobs=1))
    engine.add(engine.make_sequences([request], outputs.append))
    with counted() as transfers:
        while not engine.scheduler.idle:
            engine.step()

    assert [output.chunk.stats.drafted_tokens > 0 for output in outputs if output.ending] == [1, 1]
    steps = [call.args[1] for call in transfers.passes.call_args_list]
    rows = sum(segment.outputs for step in steps for segment in step.segments)
    bytes_per_row = sum(tensor.nbytes for tensor in transfers.downloaded) / rows
    # A selector's rows bring their 16 candidates and 32 features.
    assert bytes_per_row < (LOGITS_BYTES / 4 if drafter == "dflash2" else 80)
    # Penalties depend on the draft's own earlier tokens, so a block's rows are sampled in turn.
    if (drafter, controls) != ("dflash", "penalties"):
        assert transfers.waits.call_count <= len(steps)


@pytest.mark.parametrize("length", [1, 2, 6])
@pytest.mark.parametrize("controls", ["greedy", "sampled", "logprobs"])
def test_a_speculative_step_waits_twice_however_long_its_draft(model, controls, length):
    model, _ = model
    engine, drafted = engine_of(model, max_draft_tokens=length), []
    params = SamplingParams(max_tokens=40, ignore_eos=True, **CONTROLS[controls])
    requests = [EngineRequest(random_tokens(count), params) for count in (5, 14)]
    engine.add(engine.make_sequences(requests, [].append))
    engine.step()
    engine.observer = lambda step: drafted.extend(each.verified for each in step.scheduled)
    for _ in range(3):
        with counted() as transfers:
            engine.step()
        assert transfers.waits.call_count == 2
    assert drafted == [length] * 6


def test_the_count_notices_any_other_read():
    with counted(), pytest.raises(AssertionError):
        torch.ones(3).tolist()
