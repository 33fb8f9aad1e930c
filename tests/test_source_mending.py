"""A table that has drifted from its source: deletes that match no row, and --verify beyond databases."""

import shutil

import pytest

from tests.test_envelopes import change, event
from tests.toolkit import ndjson, parse


def differences(rtdw, arguments, status=1):
    found = parse(rtdw.shell(f"rtdw-capture {arguments} --verify", status=status).stdout)
    return [(line["table"], *line["key"].values(), line["problem"]) for line in found]


@pytest.mark.parametrize("line", ["rtdw-load feed.json {}", "rtdw-capture feed.json {} | rtdw-load"])
def test_a_feed_keeps_the_changes_that_match_no_row(rtdw, line):
    """A connector may fill in defaults around the key, so that the old row looks whole."""
    rows = [{"id": id_, "city": "Oslo", "n": 5} for id_ in (1, 2, 3)]
    feed = [
        *(event("c", row) for row in rows),
        event("d", before={"id": 1, "city": "unknown", "n": 1}),
        event("u", rows[1] | {"n": 6}, {"id": 2}),
        event("c", blank := {"id": 4, "city": "", "n": 0}, connector="postgresql"),
        event("d", before=blank, connector="postgresql"),
    ]
    (rtdw.folder / "feed.json").write_text(ndjson(feed))
    assert "--key" in rtdw.shell(line.format("--format debezium"), status=65).stderr
    kept = "SELECT table_name, line->>'id' FROM rejects ORDER BY 2; SELECT count(*) FROM t WHERE id = 4"
    assert rtdw.rows(kept) == [("t", "1"), ("t", "2"), (0,)]
    if "capture" in line:
        rtdw.shell(line.format("--format debezium --key id --resync"))
        assert rtdw.rows("SELECT id, n FROM t ORDER BY 1") == [(2, 6), (3, 5)]


def test_wal2json_with_a_key_that_it_cannot_tell(rtdw):
    rtdw.load([change("I", {"id": 1, "body": "a"})], "--format", "wal2json")
    feed = [change("I", {"id": 2, "body": None}), change("D", old={"id": 1})]
    assert "matches no row" in rtdw.load(feed, "--format", "wal2json", status=65).stderr


def test_items_of_lists_and_other_spellings_of_an_old_row(rtdw):
    columns = {
        "doc": "json",
        "bins": "blob[]",
        "times": "timestamptz[]",
        "deep": "struct(b blob, m map(text, timestamptz))",
    }
    row = {
        "doc": '{"a": 1, "b": [2]}',
        "bins": ["/wA=", None],
        "times": ["2027-01-02T09:00:00", "2027-01-02T09:00:00+01:00", "2027-01-02", "infinity"],
        "deep": {"b": "YWI=", "m": {"k": "2027-01-02 09:00:00"}},
    }
    respelled = row | {"doc": '{"b":[2],"a":1}', "times": ["2027-01-02T09:00:00Z", *row["times"][1:]]}
    lines = [{"_op": "schema", "columns": columns}, row, row, {}, respelled | {"_op": "delete"}]
    rtdw.load([*lines, {"bins": ["not base64"]}], "--table", "t", status=65)
    hours = "list_transform(times[:3], lambda it: hour(it))"
    sql = f"""SELECT hex(bins[1]), bins, {hours}, decode(deep.b), hour(deep.m['k']), deep IS NULL
        FROM t ORDER BY 1"""
    assert rtdw.rows(sql, "--tz", "Asia/Tokyo") == [
        ("FF00", ["/wA=", None], [18, 17, 9], "ab", 18, False),
        (*[None] * 5, True),
    ]


def test_another_warehouse_through_rules(rtdw):
    (rtdw.folder / "cities.csv").write_text("code,city\nO,Oslo\n")
    (rtdw.folder / "key").write_text("a secret that is long enough to be a key")
    (rtdw.folder / "rules.sql").write_text(
        "SELECT id, mask(mail) AS mail, city, hour(seen) AS hour FROM t LEFT JOIN cities USING (code)"
    )
    rules = "-q rules.sql --lookup cities=cities.csv --mask-key-file key --tz Asia/Tokyo"
    rows = [{"id": id_, "mail": "a@b", "code": "O", "seen": "2027-01-02T09:00:00Z"} for id_ in (1, 2, 3)]
    origin, rest = "rtdw://$PWD/origin", f"| rtdw-transform {rules} | rtdw-load"
    rtdw.load(rows, "-w", "origin", "--table", "t", "--key", "id")
    rtdw.shell(f"rtdw-capture {origin} {rest}")
    rtdw.load([{"_op": "delete", "id": 1}], "--table", "t")
    rtdw.load([{"_op": "delete", "id": 3}], "--table", "t", "-w", "origin")  # not sent yet
    assert differences(rtdw, f"{origin} {rules}") == [("t", 1, "missing")]
    rtdw.shell(f"rtdw-capture {origin} {rules} --verify --resync {rest}")
    assert rtdw.rows("SELECT id, city, hour FROM t ORDER BY 1") == [(1, "Oslo", 18), (2, "Oslo", 18)]
    (rtdw.folder / "key").write_text("another secret that is long enough to be a key")
    found = parse(rtdw.shell(f"rtdw-capture {origin} --verify {rules} --tz UTC", status=1).stdout)
    assert [line["columns"] for line in found] == [["mail", "hour"]] * 2


def test_a_restored_origin_that_has_passed_the_position_again(rtdw):
    def write(*ids):
        for id_ in ids:
            rtdw.load([{"id": id_}], "-w", "origin", "--table", "t", "--key", "id")

    capture = "rtdw-capture rtdw://$PWD/origin --name up"
    write(1)
    shutil.copytree(rtdw.folder / "origin", rtdw.folder / "backup")
    write(2, 3)
    rtdw.shell(f'{capture} | sed \'/"_pos":"2"/q\' | rtdw-load', status=None)
    shutil.rmtree(rtdw.folder / "origin")
    (rtdw.folder / "backup").rename(rtdw.folder / "origin")
    write(7)
    for line in (capture, f"rtdw-status --position up | {capture} --after -"):
        assert "was it restored" in rtdw.shell(line, status=1).stderr
    assert '"id":2},"problem":"extra"' in rtdw.shell(f"{capture} --verify --resync | rtdw-load").stderr
    rtdw.shell(f"{capture} | rtdw-load")
    assert rtdw.rows("FROM t ORDER BY 1") == [(1,), (7,)]


def test_files_are_verified_and_mended_unless_some_have_gone(rtdw):
    drop, load = rtdw.folder / "drop", "| rtdw-load --key id --prefix f_"
    drop.mkdir()
    (drop / "a.csv").write_text("id,n\n1,1\n2,2\n3,3\n9,n/a\n")
    (drop / "b.csv").write_text("id,n\n4,4\n")
    source = "drop --table t"
    rtdw.shell(f"rtdw-capture {source} {load}", status=65)
    rtdw.load([{"id": 1, "n": 0}, {"_op": "delete", "id": 2}, {"id": 7}], "--table", "f_t")
    with (drop / "b.csv").open("a") as file:
        file.write("5,5\n")  # not sent yet
    assert differences(rtdw, source) == [("f_t", 1, "changed"), ("f_t", 2, "missing"), ("f_t", 7, "extra")]
    rtdw.shell(f"rtdw-capture {source} --verify --resync {load}", status=65)
    assert rtdw.rows("FROM f_t ORDER BY id") == [(n, n) for n in range(1, 6)]

    (drop / "b.csv").write_text("id,n\n5,6\n")
    assert differences(rtdw, source) == [("f_t", 4, "extra")]
    (drop / "a.csv").unlink()
    assert differences(rtdw, source, status=0) == []
    assert "would delete rows" in rtdw.shell(f"rtdw-capture {source} --resync", status=1).stderr
    assert "pipe" in rtdw.run("capture", "-", "--verify", status=2).stderr


def test_a_rotated_log_is_read_again_whole_unless_it_shares_its_table(rtdw):
    log = rtdw.folder / "app.log"
    log.write_text(ndjson([{"n": 1}, {"n": 1}]))
    rtdw.shell("rtdw-capture app.log | rtdw-load")
    log.rename(rtdw.folder / "app.log.1")
    log.write_text(ndjson([{"n": 2}]))
    rtdw.load([{"_op": "delete", "n": 1}], "--table", "app")
    assert '"missing"' in rtdw.shell("rtdw-capture app.log --verify --resync | rtdw-load").stderr
    assert rtdw.rows("FROM app ORDER BY n") == [(1,), (1,), (2,)]
    (rtdw.folder / "other.log").write_text(ndjson([{"n": 3}]))
    rtdw.shell("rtdw-capture other.log --table app | rtdw-load")
    assert "other.log writes app too" in rtdw.shell("rtdw-capture app.log --resync", status=1).stderr
    (rtdw.folder / "other.log").write_text(ndjson([{"n": 4}]))
    assert "no longer there" in rtdw.shell("rtdw-capture other.log --table app --resync", status=1).stderr
