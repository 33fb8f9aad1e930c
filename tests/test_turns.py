import random

import pyarrow as pa
import pytest

from rtdw_cli.warehouse.following.turns import turns


def chunks(places, dice):
    while places:
        size = dice.randint(1, 9)
        yield pa.record_batch(list(map(list, zip(*places[:size], strict=True))), ["_seq", "_ord"])
        places = places[size:]


@pytest.mark.parametrize("seed", range(30))
def test_turns_merge_in_order_and_ties_go_by_stream(seed):
    dice = random.Random(seed)
    streams = [
        sorted((dice.randrange(6), dice.randrange(4)) for _ in range(dice.randrange(30)))
        for _ in range(dice.randint(1, 7))
    ]
    merged = []
    for turn in turns([chunks(places, dice) for places in streams]):
        assert turn
        merged += sorted((*row.values(), index) for index, rows in turn.items() for row in rows.to_pylist())
    assert merged == sorted((*place, index) for index, places in enumerate(streams) for place in places)


def test_streams_that_end_together_share_their_last_turn():
    places = [[(1, line) for line in range(first, 1000, 100)] for first in range(100)]
    streams = [
        iter([pa.record_batch(list(map(list, zip(*each, strict=True))), ["_seq", "_ord"])]) for each in places
    ]
    assert len(list(turns(streams))) == 2
