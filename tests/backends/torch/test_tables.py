"""What a batch's tables cost to send, and that a late copy still sends the right ones."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from outrider.backends.model_runner import Capacity
from outrider.backends.step import MAX_SEGMENTS, Segment
from outrider.backends.torch.tables import TorchBatchTables
from outrider.backends.trial_models import EveryOp
from outrider.models.inventory import Inventory
from tests.backends.torch.rig import device_of

pytestmark = pytest.mark.torch_backend

CAPACITY = Capacity(rows=256, positions=8192, pages=600)
DEVICE = device_of(pads=True)


class Copies(TorchFunctionMode):
    """Keeps the source of each copy, with what it held when the copy was queued."""

    def __init__(self):
        super().__init__()
        self.sources = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function.__name__ == "copy_":
            self.sources.append((arguments[1], arguments[1].clone()))
        return function(*arguments, **named or {})


def tables_of(capacity=CAPACITY):
    state = Inventory(EveryOp()).state
    return TorchBatchTables(capacity, capacity.rows, 50, state, DEVICE.place)


def test_a_later_batch_leaves_a_queued_copy_alone():
    tables = tables_of()
    with Copies() as copies:
        for token in range(3):
            tables.fill([Segment([token], token, [token], 1)], DEVICE.padded)
    assert len(copies.sources) == 3
    assert all(torch.equal(now, queued) for now, queued in copies.sources)


def test_room_for_more_rows_costs_a_small_batch_nothing():
    small, large = tables_of(), tables_of(replace(CAPACITY, rows=2048))
    with Copies() as copies:
        for tables in (small, large):
            tables.fill([Segment([1], 500, range(32), 1)], DEVICE.padded)
    assert len({source.nbytes for source, _ in copies.sources}) == 1
    assert large.lists.nbytes < 1.5 * small.lists.nbytes


def test_the_most_segments_fit_at_the_longest_context():
    tables = tables_of(replace(CAPACITY, rows=2048))
    batch = [Segment([1] * 8, 8184, range(512), 1)] * MAX_SEGMENTS
    rows = tables.rows(tables.fill(batch, DEVICE.padded))
    assert tables.lists[rows.page_lists[-1] :].tolist() == list(range(512))
    with pytest.raises(ValueError, match="page tables that the model lacks"):
        tables.fill([Segment([1], 0, [0], 1)] * (MAX_SEGMENTS + 1), DEVICE.padded)


def test_a_page_table_that_is_changed_in_place_is_read_again():
    tables, pages = tables_of(), [3, 4]
    for page in (4, 9):
        pages[1] = page
        rows = tables.rows(tables.fill([Segment([1], 17, pages, 1)], DEVICE.padded))
        assert rows.slots[0] == 16 * page + 1
    pages[0] = CAPACITY.pages
    with pytest.raises(ValueError, match="one that the model lacks"):
        tables.fill([Segment([1], 17, pages, 1)], DEVICE.padded)


def test_a_token_from_the_device_is_always_in_range():
    tables = tables_of()
    rows = tables.rows(tables.fill([Segment([1] * 4, 0, [0], 1)], DEVICE.padded))
    tables.replace_tokens(torch.tensor([0, 2, 3]), torch.tensor([-2.0, 7.0, 50.0]))
    assert rows.tokens[:4].tolist() == [0, 1, 7, 49]
