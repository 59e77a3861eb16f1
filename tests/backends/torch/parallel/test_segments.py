"""A follower gets the leader's segments, although only the changes to page tables are sent."""

import json
import random

import pytest

from outrider.backends.step import Segment, StateCheckpoint
from outrider.backends.torch.parallel.links import encode
from outrider.backends.torch.parallel.rank import SegmentCodec

pytestmark = pytest.mark.torch_backend


def bytes_sent(leader, follower, batch):
    line = encode({"step": leader.pack(batch)})
    assert follower.unpack(json.loads(line)["step"]) == batch
    return len(line)


def test_a_long_sequence_sends_little_after_its_first_pass():
    ends, pages, window = (SegmentCodec(), SegmentCodec()), list(range(8192)), list(range(8192))
    resumes, saves = StateCheckpoint(16, 0), [StateCheckpoint(32, 1)]
    batch = [Segment([1, 2, 3], 0, pages, 1, window, resumes, saves, leaves=[1])]
    assert bytes_sent(*ends, batch) > 60_000
    assert bytes_sent(*ends, batch) < 300
    pages.append(9000)
    window[4000] = 0
    assert bytes_sent(*ends, batch) < 500


def test_tables_may_grow_shrink_change_and_move():
    ends, tables, rng = (SegmentCodec(), SegmentCodec()), [[], [], []], random.Random(0)
    for _ in range(300):
        table = rng.choice(tables)
        at = rng.randint(0, len(table))
        table[at : at + rng.choice([0, 1, 70])] = rng.choices(range(3), k=rng.choice([0, 1, 70]))
        chosen = rng.sample(tables, rng.randint(1, 3))
        batch = [
            Segment([1], 0, own, 1, rng.choice([None, *tables]), saves=[], leaves=[])
            for own in chosen
        ]
        bytes_sent(*ends, batch)
