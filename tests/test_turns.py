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
    for turn in turns([chunks(places, dice) for places in streams], room=seed % 3 * 100):
        assert turn
        merged += sorted((*row.values(), index) for index, rows in turn.items() for row in rows.to_pylist())
    assert merged == sorted((*place, index) for index, places in enumerate(streams) for place in places)


def test_streams_that_end_together_share_their_last_turn():
    places = [[(1, line) for line in range(first, 1000, 100)] for first in range(100)]
    streams = [
        iter([pa.record_batch(list(map(list, zip(*each, strict=True))), ["_seq", "_ord"])]) for each in places
    ]
    assert len(list(turns(streams))) == 1


def test_a_burst_in_one_stream_does_not_cut_the_others_short():
    def stream(places, size):
        rows = pa.record_batch([[1] * len(places), places], ["_seq", "_ord"])
        return (pa.concat_batches([rows[start : start + size]]) for start in range(0, len(rows), size))

    steady = [stream(list(range(first, 10_000, 100)), 50) for first in range(10)]
    burst = stream(list(range(10, 100)), 1)
    assert len(next(turns([*steady, burst], room=10_000))[10]) == 90
