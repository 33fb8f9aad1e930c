"""rtdw-sweep --publish, to a folder."""

import json
import os
import random
import shutil
import signal
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import CommitFailedError

from rtdw_cli.serving.publishing import spans
from rtdw_cli.serving.publishing.spans import Span
from rtdw_cli.serving.publishing.store import open_store
from rtdw_cli.serving.publishing.table import Published
from tests.lake import assert_level, by_datafusion, by_duckdb, manifest, replayed
from tests.test_limits import peak_megabytes
from tests.toolkit import eventually


@pytest.fixture
def lake(rtdw):
    return rtdw.folder / "the lake"


def schema(table, key, **columns):
    return {"_op": "schema", "_table": table, "key": key, "columns": columns}


def row(table, op="insert", **values):
    return {"_table": table, "_op": op, **values}


def files(folder):
    return set(replayed(folder)[0])


def test_it_follows_changes_of_rows_and_of_schemas(rtdw, lake):
    def step(*lines, options=()):
        rtdw.load(lines, *options)
        rtdw.run("sweep", "--publish", lake)
        assert_level(rtdw, lake, "t", "history", "../a b")

    step(
        schema("t", ["id"], id="integer", n="smallint", gone="text"),
        *(row("t", id=id_, n=id_, gone="x") for id_ in range(5)),
        *(row("history", slot=1) for _ in range(3)),
        row("../a b", **{"a b": 1, "A B": 2, 'q".': 3}),
    )
    first, untouched = files(lake / "t"), manifest(lake)["tables"]["../a b"]
    step(
        schema("t", ["id"], id="integer", added="text", n="smallint", gone="text"),
        row("t", id=5, added="new"),
        row("history", "delete", slot=1),
    )
    assert first < files(lake / "t"), "an added column and a new row rewrite nothing"
    step(
        schema("t", ["id"], id="integer", added="text", n="bigint", at="timestamp"),
        row("t", "update", id=1, n=2**40),
        row("t", "delete", id=2),
        row("history", "truncate"),
    )
    assert "timestampNtz" in replayed(lake / "t")[2]["readerFeatures"]
    assert manifest(lake)["tables"]["../a b"] == untouched
    rekeyed = schema("t", ["n"], id="integer", added="text", n="bigint", at="timestamp")
    step(rekeyed, row("t", id=1, n=7), row("t", id=1, n=8), options=["--replace"])
    assert len(list(lake.iterdir())) == 5, "three tables, history and the manifest"
    [cursor] = [each for each in rtdw.run("status").stdout.splitlines() if "the lake" in each]
    assert '"behind":0' in cursor.replace(" ", "")
    rtdw.run("sweep", "--forget", lake)
    assert "the lake" not in rtdw.run("status").stdout


TYPES = {
    "boolean": (True, "boolean", True),
    "tinyint": (-128, "byte", -128),
    "utinyint": (255, "short", 255),
    "usmallint": (65535, "integer", 65535),
    "uinteger": (2**32 - 1, "long", 2**32 - 1),
    "bigint": (str(-(2**63)), "long", -(2**63)),
    "ubigint": (str(2**64 - 1), "decimal(20,0)", Decimal(2**64 - 1)),
    "hugeint": (str(2**127 - 1), "string", str(2**127 - 1)),
    "decimal(38,9)": ("9" * 29 + ".000000001", "decimal(38,9)", Decimal("9" * 29 + ".000000001")),
    "decimal(4,2)": ("-0.05", "decimal(4,2)", Decimal("-0.05")),
    "float": (0.5, "float", 0.5),
    "double": ("Infinity", "double", float("inf")),
    "text": ("é\0🙂", "string", "é\0🙂"),
    "blob": ("AP8=", "binary", b"\0\xff"),
    "uuid": ("f" * 8 + "-0000" * 3 + "-" + "1" * 12, "string", "f" * 8 + "-0000" * 3 + "-" + "1" * 12),
    "date": ("0001-01-01", "date", date.min),
    "time": ("23:59:59.5", "string", "23:59:59.5"),
    "timestamp": ("9999-12-31T23:59:59.999999", "timestamp_ntz", datetime.max),
    "timestamptz": ("2027-01-01T02:00:00.000001+02:00", "timestamp", datetime(2027, 1, 1, 0, 0, 0, 1, UTC)),
    "interval": ("1 month 2 days", "string", "1 month 2 days"),
    "json": ('{"a":[1]}', "string", '{"a":[1]}'),
    "integer[]": ([1, None], "string", "[1, null]"),
}


def test_every_type_is_exact_or_text(rtdw, lake):
    sent, delta_types, expected = ({name: each[part] for name, each in TYPES.items()} for part in range(3))
    rtdw.load([schema("t", [], **{name: name for name in TYPES}), row("t", **sent)])
    rtdw.run("sweep", "--publish", lake)
    added, fields, _ = replayed(lake / "t")
    assert {field["name"]: field["type"] for field in fields} == delta_types
    assert by_duckdb(lake / "t") == by_datafusion(lake / "t") == [expected]
    assert by_datafusion(lake / "t", where='"timestamptz" > \'2027-01-01T00:00:00Z\' and "tinyint" < 0') == [
        expected
    ]
    group = pq.read_metadata(lake / "t" / next(iter(added))).row_group(0)
    used = {encoding for index in range(group.num_columns) for encoding in group.column(index).encodings}
    assert used <= {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE"}

    for late in ("infinity", "2027-01-01"):
        rtdw.load([row("t", date=late)])
        rtdw.run("sweep", "--publish", lake)
    assert {each["date"] for each in by_datafusion(lake / "t")} == {"0001-01-01", "infinity", "2027-01-01"}


def test_only_changed_files_are_sent_and_kills_and_overlaps_are_harmless(rtdw, lake):
    rtdw.load(
        (f'{{"id":"{id_ * 7919 % 150_001:x}","n":{id_}}}' for id_ in range(150_000)), "--table=t", "--key=id"
    )
    publish = f"exec rtdw-sweep --publish '{lake}' --keep-replaced 0"
    for made in ("t/*.parquet", "t/_delta_log/*.json"):
        running = rtdw.start(publish)
        eventually(lambda: any(lake.glob(made)))  # noqa: B023
        rtdw.stop(running, signal.SIGKILL)
    assert [run.wait() for run in [rtdw.start(publish), rtdw.start(publish)]] == [0, 0]
    before = {folder: files(lake / folder) for folder in ("t", "history/t")}
    last = f"{149_999 * 7919 % 150_001:x}"
    rtdw.load([{"id": last, "n": -1}, {"id": "0", "_op": "delete"}], "--table=t")
    stale = (lake / "_rtdw.json").read_bytes()
    rtdw.shell(publish)
    level = manifest(lake)
    (lake / "_rtdw.json").write_bytes(stale)  # as a kill before the last step leaves it
    rtdw.shell(publish)
    assert manifest(lake) == level
    for folder, old in before.items():
        now = files(lake / folder)
        assert (len(old - now), len(now - old)) == (2, 2) and len(old) > 3
        assert {path.name for path in (lake / folder).glob("*.parquet")} == now
    present, history = (DeltaTable(lake / folder).to_pyarrow_table(engine="datafusion") for folder in before)
    assert sorted(present["n"].to_pylist()) == [-1, *range(1, 149_999)]
    ended = by_datafusion(lake / "history/t", where="_end_seq is not null")
    assert sorted((each["n"], each["_end_op"]) for each in ended) == [(0, "delete"), (149_999, "update")]
    assert len(history) == 150_001


def test_many_tables_are_published_together_and_an_unchanged_one_is_not_read(rtdw, lake):
    names = [f"t{number}" for number in range(6)]
    rtdw.load((row(name, id=id_, **{name: id_}) for name in names for id_ in range(20)), "--key=id")
    rtdw.run("sweep", "--publish", lake)
    log = lake / "t0/_delta_log" / f"{0:020}.json"
    entry = log.read_bytes()
    log.write_text("unreadable")
    rtdw.load([row("t1", id=3, t1=-1), row("t2", id=4, _op="delete"), row("t3", id=99)])
    rtdw.run("sweep", "--publish", lake)
    log.write_bytes(entry)
    assert_level(rtdw, lake, *names)
    assert [entry["present"]["version"] for entry in manifest(lake)["tables"].values()] == [0, 1, 1, 1, 0, 0]


@pytest.mark.thorough
def test_random_changes_reach_large_and_small_tables(rtdw, lake):
    chance, sizes = random.Random(1), {"large": 70_000, "small": 30, "bag": 30}
    rtdw.load(schema(name, [] if name == "bag" else ["id"], id="integer", n="integer") for name in sizes)
    rtdw.load(row(name, id=id_, n=0) for name, size in sizes.items() for id_ in range(size))
    for turn in range(1, 9):
        changes = [row("bag", "delete", id=turn, n=0), row("bag", id=turn, n=turn)] * (turn % 2)
        for name in chance.choices(["large", "small"], k=chance.choice([1, 3, 9000])):
            id_ = chance.randrange(sizes[name] * 11 // 10)
            changes.append(row(name, chance.choice(["update", "delete"]), id=id_, n=turn))
        rtdw.load(changes)
        rtdw.run("sweep", "--publish", lake)
        if turn % 4 == 0:
            assert_level(rtdw, lake, *sizes)


@pytest.mark.thorough
def test_values_of_a_megabyte_are_published_and_marted_in_bounded_memory(rtdw, lake):
    with (rtdw.folder / "t.ndjson").open("w") as file:
        file.writelines(f'{{"id":{id_},"text":"x{os.urandom(500_000).hex()}"}}\n' for id_ in range(900))
    rtdw.shell("rtdw-load t.ndjson --key id && rm t.ndjson && rtdw-sweep")
    assert peak_megabytes(rtdw, f"rtdw-sweep --publish '{lake}'") < 800
    assert peak_megabytes(rtdw, "rtdw-mart add m 'select *, id + 1 as next from t' --to copy") < 800
    for folder in (lake / "t", lake / "history/t", rtdw.folder / "copy/m"):
        totals = f"select count(*), sum(id), sum(strlen(text)) from '{folder}/*.parquet'"
        assert rtdw.rows(totals) == [(900, sum(range(900)), 900 * 1_000_001)]


def test_small_files_stay_few_and_rewrites_cheap():
    generator, held, written, next_ord = random.Random(1), [], 0, 0
    for _ in range(3000):
        count = generator.choice([1, 100, 5000])
        fresh, stale = Span(next_ord, next_ord + count - 1, count), spans.crowded(held, 1_000_000)
        kept, next_ord = set(held) - stale, next_ord + count
        made = spans.cut([*stale, fresh], kept, 1_000_000)
        held, written = sorted([*kept, *made]), written + sum(span.rows for span in made)
        assert [span.low for span in held] == [0, *(span.high + 1 for span in held[:-1])]
        assert len(held) < 60
    assert written < 15 * next_ord


def test_what_is_not_ours_is_left_alone_and_a_restore_is_noticed(rtdw, lake):
    rtdw.load([row("t", n=1)])
    write_deltalake(lake / "t", pa.table({"theirs": [1]}))
    assert "not made by this warehouse" in rtdw.run("sweep", "--publish", lake, status=1).stderr
    assert "itself a Delta table" in rtdw.run("sweep", "--publish", lake / "t", status=1).stderr
    (lake / "t").rename(lake / "theirs")
    shutil.copytree(rtdw.warehouse, rtdw.folder / "backup")
    rtdw.load([row("t", n=2), row("later", n=1)])
    rtdw.run("sweep", "--publish", lake)

    shutil.rmtree(rtdw.warehouse)
    (rtdw.folder / "backup").rename(rtdw.warehouse)
    rtdw.load([row("t", n=3)])
    rtdw.run("sweep", "--publish", lake)
    assert_level(rtdw, lake, "t")
    assert by_datafusion(lake / "later") == [] and by_datafusion(lake / "later", 0) == [{"n": 1}]

    DeltaTable(lake / "t").delete("n = 1")
    rtdw.run("sweep", "--publish", lake, "--keep-replaced", "0")
    assert_level(rtdw, lake, "t")
    assert not any(lake.glob("**/later"))
    assert by_datafusion(lake / "theirs") == [{"theirs": 1}]

    rtdw.load([row("t", n=4)], "-w", "other")
    assert "another warehouse" in rtdw.run("sweep", "-w", "other", "--publish", lake, status=1).stderr
    commit = json.loads(min((lake / "history/t/_delta_log").glob("*.json")).read_text().splitlines()[0])
    assert commit["commitInfo"]["rtdw"]["seq"] == 2


def test_expiry_and_erasure_reach_the_published_tables(rtdw, lake):
    def at(year, **values):
        return row("t", _ts=f"{year}-01-01T00:00:00Z", **values)

    secret = 987_654_321_012
    rtdw.load([schema("t", ["id"], id="bigint", n="bigint"), at(2001, id=1, n=1), at(2001, id=2, n=secret)])
    rtdw.load([at(2002, id=1, n=2)])
    rtdw.run("sweep", "--publish", lake)
    rtdw.run("sweep", "--retain", "t=1d", "--publish", lake)
    assert sorted(each["n"] for each in by_datafusion(lake / "history/t")) == [2, secret]
    rtdw.run("admin", "erase", "t", "--where", "id = 2", "--wait", "0")
    assert "erased" in rtdw.run("query", "from t", "--engine", "sc://unused", status=1).stderr
    rtdw.run("sweep", "--publish", lake)
    assert_level(rtdw, lake, "t")
    assert not any(str(secret) in path.read_text() for path in lake.glob("**/*.json"))
    assert not any(str(secret) in str(pq.read_table(path).to_pylist()) for path in lake.glob("**/*.parquet"))


def test_old_strays_go_and_a_commit_that_comes_second_fails(rtdw, lake):
    rtdw.load([row("t", n=1)])
    rtdw.run("sweep", "--publish", lake)
    old, recent, theirs = (
        lake / "t" / f"{name}.parquet" for name in (f"rtdw-1-1-1-{0:016}", f"rtdw-1-1-1-{1:016}", "theirs")
    )
    for path in (old, recent, theirs):
        path.touch()
    for path in set((lake / "t").glob("*.parquet")) - {recent}:
        os.utime(path, (0, 0))
    slow = Published(open_store(str(lake)), "t", manifest(lake)["warehouse"])
    record = slow.record()
    rtdw.load([row("t", n=2)])
    rtdw.run("sweep", "--publish", lake)
    assert [path.exists() for path in (old, recent, theirs)] == [False, True, True]
    with pytest.raises(CommitFailedError):
        slow.commit(record, [], [])
    assert_level(rtdw, lake, "t")


def test_old_files_outlast_their_replacement_and_a_torn_commit_is_made_again(rtdw, lake):
    rtdw.load([schema("t", ["id"], id="integer", n="integer"), row("t", id=1, n=1)])
    rtdw.run("sweep", "--publish", lake)
    for path in lake.glob("t/*.parquet"):
        os.utime(path, (0, 0))
    before = (lake / "_rtdw.json").read_bytes()
    rtdw.load([row("t", id=1, n=2)])
    rtdw.run("sweep", "--publish", lake)
    rtdw.run("sweep", "--publish", lake)
    assert by_datafusion(lake / "t", 0) == [{"id": 1, "n": 1}]

    (lake / "_rtdw.json").write_bytes(before)  # as a power cut may leave them
    (lake / "t/_delta_log" / f"{1:020}.json").write_bytes(bytes(100))
    DeltaTable(lake / "history/t").create_checkpoint()
    (lake / "history/t/_delta_log" / f"{1:020}.checkpoint.parquet").write_bytes(b"")
    rtdw.run("sweep", "--publish", lake)
    assert_level(rtdw, lake, "t")
