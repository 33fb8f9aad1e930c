"""rtdw-tail against a model: a dictionary for each table, changed one line at a time."""

import json
import random

import pytest

from tests.toolkit import ndjson, parse

CITIES = ["Oslo", "Rome", None]


def changes(output):
    """Each row line as (_seq, table, op, row, old row)."""
    found = []
    for line in parse(output):
        if line["_op"] in ("insert", "update", "delete"):
            row = {name: value for name, value in line.items() if not name.startswith("_")}
            found.append((line["_tx"], line["_table"], line["_op"], row, line.get("_before")))
    return found


def history(seed, commits):
    """A source's stream, which sends no old rows but a bag's, and the changes that it amounts to."""
    dice = random.Random(seed)
    columns = {"id": "bigint", "city": "varchar", "n": "integer"}
    lines = [{"_op": "open", "_source": "shop", "_after": None}]
    lines += [
        {"_op": "schema", "_table": name, "key": key, "columns": columns}
        for name, key in (("a", ["id"]), ("b", ["id"]), ("bag", []))
    ]
    keyed, bag, expected, transactions = {"a": {}, "b": {}}, [], [], []
    for seq in range(1, commits + 1):
        for _ in range(dice.randint(1, 12)):
            name = dice.choice(["a", "b", "bag"])
            row = {"id": dice.randrange(12), "city": dice.choice(CITIES), "n": dice.randrange(3)}
            old = keyed[name].get(row["id"]) if name in keyed else dice.choice([None, *bag[:1]])
            op = "insert" if old is None else dice.choice(["update", "update", "delete"])
            if name == "bag":
                bag[:] = bag[op != "insert" :] + [row] * (op != "delete")
                sent = old if op == "delete" else row | ({"_before": old} if old else {})
            elif op == "delete":
                sent = {"id": keyed[name].pop(row["id"])["id"]}
            else:
                sent = keyed[name][row["id"]] = row
            lines.append({"_table": name, "_op": op, **sent})
            expected.append((seq, name, op, old if op == "delete" else row, old))
        transactions.append([*lines, {"_op": "commit", "_source": "shop", "_pos": str(seq)}])
        lines = []
    return transactions, expected


def load(rtdw, transactions, start, stop):
    reopened = [{"_op": "open", "_source": "shop", "_after": str(start)}] if start else []
    rtdw.load(reopened + [line for each in transactions[start:stop] for line in each])


@pytest.fixture
def shop(rtdw):
    """Sixty commits, of which some are merged, some swept and some fresh."""
    transactions, expected = history(1, 60)
    for start, stop in ((0, 40), (40, 41), (41, 60)):
        if start:
            rtdw.run("sweep")
        load(rtdw, transactions, start, stop)
    return expected


def test_the_log_is_the_model_and_a_sweep_changes_no_byte(rtdw, shop):
    requests = [(), ("--from", 38), ("-n", 25), ("a", "bag", "--where", "city = 'Oslo'")]
    before = [rtdw.run("tail", *request).stdout for request in requests]
    assert changes(before[0]) == shop
    assert changes(before[1]) == [change for change in shop if change[0] >= 38]
    assert changes(before[2]) == shop[-25:]
    seq = 1
    for line in parse(before[0])[4:]:
        assert int(line.get("_tx") or line["_pos"]) == seq
        seq += line["_op"] == "commit"
    assert seq == 61
    rtdw.run("sweep")
    assert [rtdw.run("tail", *request).stdout for request in requests] == before


def test_where_gives_the_changes_of_the_rows_that_meet_it(rtdw, shop):
    expected = []
    for seq, table, op, row, old in shop:
        new = row if op != "delete" and row["city"] == "Oslo" else None
        old = old if old and old["city"] == "Oslo" else None
        if new or old:
            expected.append(
                (seq, table, "update" if new and old else "insert" if new else "delete", new or old, old)
            )
    where = "city = 'Oslo' -- the capital"
    assert changes(rtdw.run("tail", "--where", where).stdout) == expected
    assert changes(rtdw.run("tail", "--where", where, "-n", 30).stdout) == expected[-30:]
    assert changes(rtdw.run("tail", "--where", "_op = 'update' and _table != 'a' and _seq > 9").stdout) == [
        change for change in shop if change[2] == "update" and change[1] != "a" and change[0] > 9
    ]
    rtdw.shell(f'rtdw-tail --where "{where}" | rtdw-load -w oslo')
    for table in ("a", "b", "bag"):
        assert rtdw.rows(f"from {table} order by all", "-w", "oslo") == rtdw.rows(
            f"from {table} where city = 'Oslo' order by all"
        )


def test_a_copy_has_the_same_history_and_is_never_doubled(rtdw, shop):
    rtdw.shell("rtdw-tail | rtdw-load -w copy")
    assert rtdw.shell("rtdw-tail | rtdw-load -w copy", status=75)
    everything = "; ".join(f"from history.{table} order by all" for table in ("a", "b", "bag"))
    assert rtdw.query(everything, "-w", "copy") == rtdw.query(everything)
    rtdw.shell("rtdw-tail a --from 50 | rtdw-load -w excerpt")
    assert rtdw.value("select count(*) from a", "-w", "excerpt") > 0


def test_every_type_arrives_as_it_left(rtdw):
    values = {
        "uuid": "0b9c2f6e-5d1a-4c3b-8e7f-2a6d4c8b1e90",
        "bigint": "9007199254740993",
        "hugeint": "170141183460469231731687303715884105727",
        "decimal(20,9)": "0.000000001",
        "double": "NaN",
        "float": 0.1,
        "blob": "AP8=",
        "date": "infinity",
        "time": "24:00:00",
        "timestamp": "2027-01-02T09:00:00.250000",
        "timestamptz": "2027-01-02T09:00:00Z",
        "interval": "1 day",
        "json": '{"a":[1,"x"]}',
        "integer[]": "[1,null]",
        "boolean": True,
        "varchar": 'é"\\\n\x00\x1b',
    }
    # Names that rtdw's own SQL and the stream also use.
    names = ["c2", "c1", "_ord", "_seq", "__op", "_version", "stored", "Id", "id", 'a"b.c', *"uvwxyz"]
    row = dict(zip(names, values.values(), strict=True)) | {"empty": None}
    schema = {"_op": "schema", "key": ["c2"], "columns": dict(zip(names, values, strict=True))}
    rtdw.load([schema, row, {"c2": row["c2"]}, row, {"_op": "delete", "c2": row["c2"]}, row], "--table", "t")
    blank = dict.fromkeys(row) | {"c2": row["c2"]}
    output = rtdw.run("tail", "--tz", "Asia/Tokyo", "--where", "empty > 1 or len(x) = 2 or c1 is null").stdout
    lines = [json.loads(line) for line in output.split("\n")[2:7]]
    assert [{name: line[name] for name in row} for line in lines] == [row, blank, row, row, row]
    assert [line.get("_before") for line in lines] == [None, row, blank, row, None]
    rtdw.run("load", "-w", "copy", stdin=output)
    assert rtdw.run("query", "from t", "-w", "copy").stdout == rtdw.run("query", "from t").stdout
    assert "\x1b" not in rtdw.run("tail", "--format", "text").stdout
    rtdw.run("sweep")
    assert rtdw.run("tail").stdout.split("\n")[1:7] == output.split("\n")[1:7]


def test_truncates_and_changes_of_key_replay(rtdw):
    rows = [{"id": number * 7 % 50, "code": f"x{number}"} for number in range(50)]
    steps = [
        (rows + rows[:5], ()),
        (rows, ("--replace", "--key", "id")),
        ([{"_op": "update", "id": 99, "code": "moved", "_before": {"id": 7}}], ()),
        ([{"id": 1, "code": "p"}, {"id": 1, "code": "q"}], ("--replace", "--key", "code")),
    ]
    for lines, options in steps:
        rtdw.load(lines, "--table", "t", *options)
        rtdw.shell("rtdw-tail --cursor c | rtdw-load -w stepwise")
    whole = rtdw.run("tail").stdout
    assert [change[2:4] for change in changes(whole) if change[0] == 3] == [
        ("delete", {"id": 7, "code": "x1"}),
        ("insert", {"id": 99, "code": "moved"}),
    ]
    rtdw.run("load", "-w", "whole", stdin=whole)
    for copy in ("stepwise", "whole"):
        assert rtdw.rows("from t order by all", "-w", copy) == [(1, "p"), (1, "q")]
    rtdw.run("sweep")
    assert rtdw.run("tail").stdout == whole


def test_commits_of_many_batches_keep_their_order_across_tables(rtdw):
    """Large enough for the paths that sort, slice and wait on disk. Times run backwards, too."""
    count = 78_000
    first = [{"_table": "ab"[n % 3 == 0], "id": n * 7919 % count, "n": n} for n in range(count)]
    second = [
        row | {"n": -row["n"], "_ts": "2020-01-01T00:00:00Z"} for row in first[::-1] if row["_table"] == "a"
    ]
    (rtdw.folder / "1").write_text(ndjson(first))
    (rtdw.folder / "2").write_text(ndjson([*second, {"_table": "b", "_op": "truncate"}]))
    rtdw.run("load", "1", "--key", "id")
    assert [row[3]["n"] for row in changes(rtdw.run("tail").stdout)] == list(range(count))
    rtdw.run("load", "2")
    output = rtdw.run("tail").stdout
    found = [(op, row["n"], old and old["n"]) for _, _, op, row, old in changes(output)]
    gone = sorted((row for row in first if row["_table"] == "b"), key=lambda row: row["id"])
    assert found == [
        *(("insert", row["n"], None) for row in first),
        *(("update", row["n"], -row["n"]) for row in second),
        *(("delete", row["n"], row["n"]) for row in gone),
    ]
    assert rtdw.run("tail", "-n", 40_000).stdout.splitlines()[3:-1] == output.splitlines()[-40_001:-1]
    assert rtdw.shell("rtdw-tail | head -n 1").stderr == ""
    rtdw.run("sweep")
    assert rtdw.run("tail").stdout == output


def test_rows_too_wide_for_the_usual_memory(rtdw):
    rows = [{"id": id_} | {f"c{n}": f"{id_ + n:020}" for n in range(300)} for id_ in range(2500)]
    rtdw.load([*rows, *({"id": row["id"]} for row in rows)], "--table", "t", "--key", "id")
    assert [old for *_, old in changes(rtdw.run("tail").stdout)] == [None] * len(rows) + rows


def test_large_rows_come_in_the_same_order_as_small_ones(rtdw):
    """They are sorted on disk. A truncate's deletes tie, and go by key."""

    def row(id_, version):
        return {"id": id_, "text": random.Random(f"{id_} {version}").randbytes(20_000).hex()}

    ids = random.Random(1).sample(range(100), 100)
    lines = [row(id_, 0) for id_ in ids] + [row(id_, 1) for id_ in ids[:30]]
    rtdw.load([*lines, {"_op": "truncate"}], "--table", "t", "--key", "id")
    expected = [("insert", row(id_, 0), None) for id_ in ids]
    expected += [("update", row(id_, 1), row(id_, 0)) for id_ in ids[:30]]
    expected += [("delete", *[row(id_, int(id_ in ids[:30]))] * 2) for id_ in range(100)]
    for line in ("rtdw-tail", "rtdw-sweep && rtdw-tail"):
        assert [change[2:] for change in changes(rtdw.shell(line).stdout)] == expected


def test_mistakes_get_a_message_and_no_output(rtdw):
    assert "no warehouse" in rtdw.run("tail", status=1).stderr
    rtdw.load([{"_table": "a", "x": 1}, {"_table": "b", "y": 1}, "not json"], status=65)
    for arguments, status, words in [
        (("c",), 1, "The tables: a, b"),
        (("--from", "yesterday"), 2, "is not start, now or a _seq"),
        (("--from", 9), 2, "is at _seq 1"),
        (("--where", "true) or (true"), 2, "not one SQL condition"),
        (("--where", "z = 1"), 2, "Its columns: x"),
        (("a", "b", "--where", "x = 1"), 2, "does not fit b"),
        (("--where", "count(*) > 1"), 2, "aggregates"),
        (("--tz", "Mars"), 2, "not a time zone"),
        (("--drop-cursor", "c"), 1, "no cursor c"),
    ]:
        refused = rtdw.run("tail", *arguments, status=status)
        assert words in refused.stderr and refused.stdout == ""
    assert [change[1] for change in changes(rtdw.run("tail", "--where", "x = 1").stdout)] == ["a"]
    assert [line["_table"] for line in parse(rtdw.run("tail", "--rows-only").stdout)] == ["a", "b"]
    assert [change[3]["line"] for change in changes(rtdw.run("tail", "rejects").stdout)] == ["not json"]
