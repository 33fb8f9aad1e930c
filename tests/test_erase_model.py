"""Random changes, sweeps and erasures, against the history from just before each erasure."""

import random

from rtdw_cli.serving.admin.erase import erase
from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.events import DELETE, Batch, Truncate
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.feed import Feed
from rtdw_cli.warehouse.loading.load import Loader
from rtdw_cli.warehouse.sweeping import merging
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition
from rtdw_cli.warehouse.views import create_views
from tests.erasing import traces
from tests.toolkit import ndjson


def load(warehouse, lines):
    loader = Loader(warehouse, print)
    reader = Reader(ReadOptions(("id",), known=loader.known))
    loader.load(reader.read([ndjson(lines).encode()], "test", "t"), at_once=True)
    loader.finish()


def rows(warehouse, sql):
    with warehouse.snapshot() as snapshot, connect(warehouse.temporary) as connection:
        create_views(connection, snapshot, sql)
        return connection.execute(sql).fetchall()


def follow(warehouse, copy, after):
    with Feed(warehouse, "test") as feed:
        for event in feed.read(after):
            if isinstance(event, Truncate):
                copy.clear()
            for each in event.rows if isinstance(event, Batch) else ():
                for op, row in zip(each.ops, each.values.to_pylist(), strict=True):
                    copy.pop(row["id"]) if op == DELETE else copy.update({row["id"]: row["who"]})
    return warehouse.catalog.seq


def test_only_the_chosen_keys_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_FILE_ROWS", 40)
    chance, copy, after = random.Random(1), {}, 0
    history = "select id, who, _seq, _end_seq, _end_op from history.t order by all"
    with Warehouse.open(tmp_path, create=True) as warehouse:
        load(warehouse, [{"id": id_, "who": f"person-{id_ % 40}-"} for id_ in range(120)])
        sweep_partition(warehouse)
        for turn in range(4):
            for _ in range(chance.choice([2, 18])):  # enough, at times, to be folded
                op, who = chance.choice(["insert", "insert", "delete"]), f"person-{chance.randrange(40)}-"
                load(warehouse, [{"id": chance.randrange(130), "who": who, "_op": op}])
                if chance.random() < 0.1:
                    sweep_partition(warehouse)
            if chance.random() < 0.7:
                after = follow(warehouse, copy, after)
            before, who = rows(warehouse, history), f"person-{turn}-"
            doomed = {version[0] for version in before if version[1] == who}

            erase(warehouse, "t", f"who = '{who}'", "UTC", dry_run=False, force=True, wait=0)

            assert rows(warehouse, history) == [each for each in before if each[0] not in doomed]
            assert traces(tmp_path, who) == []
        follow(warehouse, copy, after)
        sweep_partition(warehouse)
        assert sorted(copy.items()) == rows(warehouse, "from t order by id")
