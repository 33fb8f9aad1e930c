"""Random changes, batch cuts and sweeps, against a model made of dicts and lists."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.loading import pending, settling
from rtdw_cli.warehouse.loading.load import Loader
from rtdw_cli.warehouse.sweeping import merging
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition
from rtdw_cli.warehouse.views import TableViews
from tests.toolkit import ndjson, parse

COLUMNS = {"region": "varchar", "id": "bigint", "n": "integer", "note": "varchar"}
KEYS = {"one": ["id"], "two": ["region", "id"], "bag": []}


def moment(second):
    return (datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=second)).strftime("%Y-%m-%dT%H:%M:%SZ")


class Model:
    """Each version is [row, seq, from, end seq, to]."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.versions = {table: [] for table in KEYS}
        self.seq = self.clock = self.raised = self.tx = 0

    def current(self, table):
        return [version for version in self.versions[table] if version[3] is None]

    def find(self, table, row):
        names = KEYS[table] or COLUMNS
        return next((v for v in self.current(table) if all(v[0][name] == row[name] for name in names)), None)

    def end(self, version):
        if version:
            version[3:] = self.seq, moment(self.raised)

    def put(self, table, row):
        if KEYS[table]:
            self.end(self.find(table, row))
        self.versions[table].append([row, self.seq, moment(self.raised), None, None])

    def row(self, table):
        pick = self.random.choice
        return {
            "region": pick("ab"),
            "id": self.random.randrange(120 if KEYS[table] else 4),
            "n": pick([None, 1, 2]),
            "note": pick([None, "x", 'é"\n']),
        }

    def commit(self, size):
        self.seq += 1
        lines = []
        for _ in range(self.random.randint(1, 3)):
            self.tx += 1
            self.clock += self.random.randint(-2, 4)
            self.raised = max(self.raised, self.clock) if self.tx > 1 else self.clock
            for _ in range(self.random.randint(1, size)):
                table = self.random.choice(list(KEYS))
                head = {"_table": table, "_tx": self.tx, "_ts": moment(self.clock)}
                is_snapshot = self.random.random() < 0.02
                lines += [head | line for line in (self.snapshot if is_snapshot else self.change)(table)]
                if is_snapshot:
                    break
        return [*lines, {"_op": "commit", "_source": "db", "_pos": str(self.seq)}]

    def change(self, table):
        row, chance = self.row(table), self.random.random()
        old = self.random.choice(self.current(table))[0] if self.current(table) else None
        if chance < 0.5 or not old:
            self.put(table, row)
            return [{"_op": "insert"} | row]
        if chance < 0.7:
            row = self.random.choice([row, old]) if KEYS[table] else old
            self.end(self.find(table, row))
            return [{"_op": "delete"} | {name: row[name] for name in KEYS[table] or COLUMNS}]
        if chance < 0.9:
            row |= {name: old[name] for name in KEYS[table]}
        line = {"_op": "update", "_before": {name: old[name] for name in KEYS[table] or COLUMNS}} | row
        if self.random.random() < 0.4:
            row["note"] = old["note"]
            line = {name: value for name, value in line.items() if name != "note"} | {"_unchanged": ["note"]}
        self.end(self.find(table, old))
        self.put(table, row)
        return [line]

    def snapshot(self, table):
        rows = [version[0] for version in self.current(table) if self.random.random() < 0.8]
        rows = [row | {"n": 9} if self.random.random() < 0.2 else row for row in rows]
        for version in self.current(table):
            if not KEYS[table] or version[0] not in rows:
                self.end(version)
        for row in rows:
            if not KEYS[table] or not self.find(table, row):
                self.put(table, row)
        return [{"_op": "truncate"}, *({"_op": "insert"} | row for row in rows)]

    def rows(self, table, holds):
        return Counter(tuple(version[0].values()) for version in self.versions[table] if holds(*version[1:]))


def load_in_pieces(warehouse, lines, choose):
    """The loader itself, since only here can a test choose where the input is cut."""
    cuts = sorted(choose.sample(range(1, len(lines)), min(choose.randrange(6), len(lines) - 1)))
    blocks = [
        ndjson(lines[start:stop]).encode() for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
    ]
    loader = Loader(warehouse, on_reject=pytest.fail)
    loader.load(Reader(ReadOptions(known=loader.known)).read(blocks, "test", None), at_once=False)
    loader.finish()


def by_table(rtdw, columns, source, *options):
    sql = "; ".join(f"select '{table}' as t, {columns} from {source}{table}" for table in KEYS)
    found = {table: Counter() for table in KEYS}
    for row in parse(rtdw.run("query", sql, *options).stdout):
        found[row.pop("t")][tuple(row.values())] += 1
    return found


@pytest.mark.parametrize("seed", range(3))
def test_present_history_and_past_match_the_model(rtdw, monkeypatch, seed):
    monkeypatch.setattr(merging, "_FILE_ROWS", 12)  # so that a small table has many base files
    monkeypatch.setattr(merging, "WORTH_MERGING", 0.4)
    monkeypatch.setattr(settling, "rows_in", lambda era, size: 20)
    model, choose = Model(seed), random.Random(seed)
    for round_ in range(10):
        lines = [{"_op": "open", "_source": "db", "_after": str(model.seq) if model.seq else None}]
        lines += [
            {"_op": "schema", "_table": name, "key": key, "columns": COLUMNS} for name, key in KEYS.items()
        ]
        for _ in range(choose.randint(1, 3)):
            lines += model.commit(choose.choice([3, 10]) if round_ else 80)
        with Warehouse.open(rtdw.warehouse, create=True) as warehouse:
            load_in_pieces(warehouse, lines, choose)
            if choose.random() < 0.6 and round_ < 9:
                sweep_partition(warehouse)

    def check():
        assert by_table(rtdw, "*", "") == {
            t: model.rows(t, lambda seq, start, end, stop: end is None) for t in KEYS
        }
        assert by_table(rtdw, "* exclude (_end_op)", "history.") == {
            table: Counter((*v[0].values(), v[1], v[2], v[4], v[3]) for v in model.versions[table])
            for table in KEYS
        }
        then, time = choose.randrange(model.seq), moment(choose.randrange(model.raised))
        assert by_table(rtdw, "*", "", "--as-of", then) == {
            t: model.rows(t, lambda seq, start, end, stop: seq <= then < (end or then + 1)) for t in KEYS
        }
        assert by_table(rtdw, "*", "", "--as-of", time) == {
            t: model.rows(t, lambda seq, start, end, stop: start <= time < (stop or "never")) for t in KEYS
        }
        with Warehouse.open(rtdw.warehouse) as warehouse, warehouse.snapshot() as snapshot:
            connection = connect(rtdw.folder / "spill")
            for table in KEYS:
                log = ChangeLog(connection, snapshot, table).weighted(then, model.seq - 1)
                changes = connection.sql(f"select {', '.join(COLUMNS)}, _weight from {log}").fetchall()
                assert Counter(changes) == Counter(
                    (*version[0].values(), weight)
                    for version in model.versions[table]
                    for seq, weight in ((version[1], 1), (version[3], -1))
                    if seq and then < seq < model.seq
                )

    check()
    rtdw.run("sweep")
    check()


@pytest.mark.parametrize("seed", range(2))
def test_time_never_runs_backwards_within_a_key_of_plain_input(rtdw, seed):
    choose, expected, latest = random.Random(seed), [], {}
    for round_ in range(4):
        lines = []
        for _ in range(25):
            id_, second = choose.randrange(8), choose.randrange(50) + 10 * round_
            is_delete = latest.get(id_, (0, True))[1] is False and choose.random() < 0.3
            latest[id_] = max(second, latest.get(id_, (0,))[0]), is_delete
            lines.append({"id": id_, "_ts": moment(second), "_op": "delete" if is_delete else "insert"})
            if not is_delete:
                expected.append((id_, moment(latest[id_][0])))
        rtdw.load(lines, "--table", "t", "--key", "id")
        if round_ % 2 == seed:
            rtdw.run("sweep")
    assert Counter(rtdw.rows("select id, _valid_from from history.t")) == Counter(expected)
    assert rtdw.value("select count(*) from history.t where _valid_to < _valid_from") == 0


LAST_STEPS = {
    "more new keys": [[{"id": 900}], [{"id": 800}]],
    "the highest key again": [[{"id": 59}]],
    "the lowest key again": [[{"id": 0}]],
    "a key twice in one commit": [[{"id": 70}, {"id": 70}]],
    "a key twice in one fold": [[{"id": min(70 + n, 84)}] for n in range(16)],
    "a key again after a fold": [*([{"id": 70 + n}] for n in range(16)), [{"id": 85}]],
    "a delete": [[{"id": 70}], [{"id": 70, "_op": "delete"}]],
    "a changed key": [[{"id": 70, "_op": "update", "_before": {"id": 3}}]],
    "a key twice in one file": [[{"id": n} for n in (*range(70, 80), *range(79, 90))]],
}


@pytest.mark.parametrize("case", LAST_STEPS)
def test_rising_keys_skip_the_joins_only_until_one_comes_again(rtdw, monkeypatch, case):
    monkeypatch.setattr(pending, "_MOST_BYTES", 0)  # each block is written as it comes
    counted = [[{"id": n} for n in ids] for ids in (range(56), range(56, 58), range(58, 60))]
    expected, versions = {}, 0
    with Warehouse.open(rtdw.warehouse, create=True) as warehouse:
        for step, lines in enumerate([*counted, *LAST_STEPS[case]]):
            for line in lines:
                expected.pop(line.get("_before", line)["id"], None)
                if line.get("_op") != "delete":
                    expected[line["id"]], versions = step, versions + 1
            rows = [line | {"step": step} for line in lines]
            blocks = [ndjson(rows[at : at + 10]).encode() for at in range(0, len(rows), 10)]
            loader = Loader(warehouse, on_reject=pytest.fail)
            loader.load(Reader(ReadOptions(("id",), known=loader.known)).read(blocks, "test", "t"), True)
            loader.finish()
            if step < 2:  # a base file, then a delta
                sweep_partition(warehouse)
        with warehouse.snapshot() as snapshot, connect(rtdw.folder / "spill") as connection:
            views = TableViews(connection, snapshot, "t")
            assert views.eras[0].only_adds == (case == "more new keys")
            assert sorted(connection.sql(views.image()).fetchall()) == sorted(expected.items())
            counts = f"select count(*), count(*) filter (_end_seq is null) from ({views.history()})"
            assert connection.sql(counts).fetchall() == [(versions, len(expected))]


def test_settled_segments_of_far_apart_integers_are_folded(rtdw):
    choose = random.Random(1)
    numbers = [choose.randint(-(2**31), 2**31 - 1) for _ in range(1600)]
    schema = {"_op": "schema", "key": ["id"], "columns": {"id": "bigint", "n": "integer", "note": "text"}}
    with Warehouse.open(rtdw.warehouse, create=True) as warehouse:
        loader = Loader(warehouse, on_reject=pytest.fail)
        reader = Reader(ReadOptions(known=loader.known))
        for start in range(0, len(numbers), 100):
            rows = ({"id": n, "n": numbers[n], "_unchanged": ["note"]} for n in range(start, start + 100))
            loader.load(reader.read([ndjson([schema, *rows]).encode()], "test", "t"), at_once=True)
            loader.finish()
        assert [segment.rows for segment in warehouse.catalog.all_segments()] == [len(numbers)]
    assert rtdw.value("select list(n order by id) from t") == numbers
