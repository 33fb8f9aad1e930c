"""rtdw-watch as people use it. test_watch_oracle.py checks its results against recomputing."""

import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.toolkit import eventually, ndjson, parse
from tests.watching import Replica, Watcher, changes

ROUTED = (
    "select city.name, sum(package.weight) from package, city where package.weight > 100"
    " and package.service = 'priority' and package.zip = city.zip group by city.name"
)
CITIES = [
    {"_op": "schema", "_table": "city", "key": ["zip"]},
    {"_table": "city", "zip": 1, "name": "Oslo"},
    {"_table": "city", "zip": 2, "name": "Rome"},
]
OPEN = {"_op": "open", "_source": "s", "_after": None}
COMMIT = {"_op": "commit", "_source": "s", "_pos": "1"}


def package(id_, zip_, weight, service="priority"):
    return {"_table": "package", "id": id_, "zip": zip_, "weight": weight, "service": service}


PACKAGES = [
    {"_op": "schema", "_table": "package", "key": ["id"]},
    *(
        package(1, 1, 150),
        package(2, 1, 120),
        package(3, 2, 200),
        package(4, 2, 50),
        package(5, 2, 900, "ground"),
    ),
]


def watch(rtdw, *arguments, lines=(), status=0):
    return rtdw.run("watch", *arguments, stdin=ndjson(lines), status=status)


def test_a_rerouted_package_moves_its_weight(rtdw):
    rtdw.load(CITIES + PACKAGES)
    watcher = Watcher(rtdw, f'exec rtdw-watch -f "{ROUTED}"')
    watcher.step()
    assert watcher.replica.rows() == [("Oslo", 270), ("Rome", 200)]
    assert watcher.replica.keys == {"result": ["name"]}
    rtdw.load([package(1, 2, 150)])
    moved = {
        (line["name"], *line["_before"].values(), line["sum(package.weight)"])
        for line in changes(watcher.step())
    }
    assert moved == {("Oslo", "Oslo", 270, 120), ("Rome", "Rome", 200, 350)}
    assert rtdw.stop(watcher.process, signal.SIGTERM) == 128 + signal.SIGTERM
    assert watcher.stderr == ""


def test_stdin_joins_a_stored_table_that_changes(rtdw):
    rtdw.load(CITIES)
    watcher = Watcher(rtdw, f'rtdw-watch --stdin --key id "{ROUTED}"')
    watcher.send([{"id": 1, "zip": 1, "weight": 150, "service": "priority"}])
    watcher.until([("Oslo", 150)])
    rtdw.load([{"_table": "city", "zip": 1, "name": "Kristiania"}])
    watcher.until([("Kristiania", 150)])


def test_the_output_pipes_into_watch_load_and_jq(rtdw):
    rtdw.load(CITIES + PACKAGES)
    first = "rtdw-watch 'select zip, sum(weight) as weight from package group by zip'"
    piped = rtdw.shell(f"{first} | rtdw-watch --stdin 'select max(weight) from result'")
    assert Replica().read(piped.stdout).rows() == [(1150,)]
    assert rtdw.shell(f"{first} --rows-only | jq -s 'map(.weight) | add'").stdout == "1420\n"
    rtdw.shell(f"{first} --name by_zip | rtdw-load")
    rtdw.load([{"_table": "package", "_op": "delete", "id": id_} for id_ in (1, 2)])
    rtdw.shell(f"{first} --name by_zip | rtdw-load")
    assert rtdw.rows("from by_zip") == [(2, 1150)]


def test_every_type_survives_the_pipe(rtdw):
    rtdw.load([{"n": 1}], "--table", "t")
    sql = """select n, 170141183460469231731687303715884105727 as big, 1.50 as d, 'nan'::double as nan,
        [n, 2] as list, {'a': 'x"y'} as struct, '{"k": 1.10}'::json as json, interval 3 day as span,
        '\\xFF'::blob as blob, timestamptz '2027-01-02 03:04:05.5Z' as at, time '01:02' as time,
        md5('a')::uuid as id, null as nothing, 'a'::enum('a', 'b') as kind,
        timestamp_ns '2027-01-02 03:04:05.123456789' as ns, 'é' as _op from t"""
    (rtdw.folder / "types.sql").write_text(sql)
    rtdw.shell("rtdw-watch -q types.sql | rtdw-watch --stdin 'from types' | rtdw-load")
    assert rtdw.rows("from result") == rtdw.rows(sql)


def test_only_whole_transactions_count(rtdw):
    row = {"_table": "t", "n": 1}
    done = watch(
        rtdw,
        "--stdin",
        "select sum(n) from t",
        lines=[OPEN, row, COMMIT, row, OPEN, row, COMMIT, row],
        status=75,
    )
    assert Replica().read(done.stdout).rows() == [(2,)]
    assert "inside a transaction" in done.stderr


def test_a_bad_line_is_named_and_left_out(rtdw):
    done = watch(rtdw, "--stdin", "select sum(n) from t", lines=[{"n": 1}, {"n": "x"}, {"n": 2}], status=65)
    assert Replica().read(done.stdout).rows() == [(3,)]
    assert "stdin:2" in done.stderr


def test_a_bag_outlasts_new_columns_and_wider_types(rtdw):
    watcher = Watcher(rtdw, "rtdw-watch --stdin 'select count(*), sum(n) from t'")
    watcher.send([{"n": 1, "other": 5}, {"n": 1, "other": 6}])
    watcher.until([(2, 2)])
    watcher.send([{"n": 0.5, "other": 0.5, "more": "x"}])
    watcher.until([(3, 2.5)])
    watcher.send([{"_op": "delete", "n": 1, "other": 7}, {"_op": "delete", "n": 1, "other": 5}])
    watcher.step()
    assert watcher.replica.rows() == [(2, 1.5)]


def test_a_float_sum_is_exact_after_a_delete(rtdw):
    watcher = Watcher(rtdw, "rtdw-watch --stdin --key id 'select sum(x), count(x) from t'")
    watcher.send([{"id": 1, "x": 0.1}, {"id": 2, "x": 1e17}])
    watcher.until([(1e17, 2)])
    watcher.send([{"id": 2, "_op": "delete"}])
    watcher.step()
    assert watcher.replica.rows() == [(0.1, 1)]
    watcher.send([{"id": 1, "_op": "delete"}])
    watcher.step()
    assert watcher.replica.rows() == [(None, 0)]


def test_a_stored_table_may_gain_columns_and_come_late(rtdw):
    rtdw.load(CITIES)
    watcher = Watcher(rtdw, "rtdw-watch -f 'select * from t'")
    eventually(lambda: "there is no table t; waiting" in watcher.stderr)
    rtdw.load([{"id": 1}], "--table", "t", "--key", "id")
    watcher.until([(1,)])
    rtdw.load([{"id": 2, "note": "x"}], "--table", "t")
    watcher.until([(1, None), (2, "x")])


@pytest.mark.parametrize("piped", [False, True])
def test_a_window_lets_rows_in_and_out_as_time_passes(rtdw, piped):
    def click(page, seconds):
        return {
            "_table": "clicks",
            "page": page,
            "ts": (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(),
        }

    sql = """select page, count(*) from clicks
        where ts > now() - interval '5 minutes' and ts <= now() group by page"""
    rtdw.load([click("staying", -10), click("gone", -400)])
    watcher = Watcher(rtdw, f'rtdw-watch {"--stdin" if piped else "-f"} "{sql}"')
    send = watcher.send if piped else rtdw.load
    watcher.send([click("staying", -10), click("gone", -400)])
    watcher.until([("staying", 1)])
    send([click("leaving", -297), click("coming", 3.5)])
    watcher.until([("coming", 1), ("staying", 1)])
    assert watcher.stderr == ""


def test_recomputing_says_so(rtdw):
    rtdw.load(CITIES)
    done = watch(rtdw, "select count(*) from history.city")
    assert Replica().read(done.stdout).rows() == [(2,)]
    assert "result is recomputed after each change, because it reads history.city" in done.stderr


def test_an_aggregate_is_watched_as_fresh_as_it_is_queried(rtdw):
    rtdw.load(PACKAGES)
    rtdw.run("agg", "add", "by_zip", "select zip, sum(weight) as weight from package group by zip")
    rtdw.run("agg", "run")
    watcher = Watcher(rtdw, "rtdw-watch -f 'from agg.by_zip'")
    watcher.until([(1, 270), (2, 1150)])
    for weight in (10, 20):
        rtdw.load([package(9, 1, weight)])
        watcher.until([(1, 270 + weight), (2, 1150)])


def test_a_changed_file_sends_only_what_changed_in_it(rtdw):
    def save(text):
        (rtdw.folder / "q.sql").write_text(text)

    def in_zip(*zips):
        return "".join(f"-- name: zip{n}\nselect count(*) from package where zip = {n};\n" for n in zips)

    rtdw.load(CITIES + PACKAGES)
    save(in_zip(1, 2))
    watcher = Watcher(rtdw, "rtdw-watch -f -q q.sql")
    watcher.step()
    save(in_zip(1, 3) + "-- name: heavy\nselect max(weight) from package, zip1")
    assert {line.get("_table") for line in watcher.step()} == {"zip2", "zip3", "heavy", None}
    assert [watcher.replica.rows(name) for name in ("zip2", "zip3", "heavy")] == [[], [(0,)], [(900,)]]
    save("-- name: zip1\nselec oops")
    eventually(lambda: "The queries stay as they were" in watcher.stderr)
    rtdw.load([package(1, 3, 1000)])
    watcher.step()
    assert [watcher.replica.rows(name) for name in ("zip1", "zip3", "heavy")] == [[(1,)], [(1,)], [(1000,)]]


def test_a_late_query_on_stdin_is_right_or_refused(rtdw):
    first = "-- name: a\nselect sum(n) from t;\n"
    (rtdw.folder / "q.sql").write_text(first)
    watcher = Watcher(rtdw, "rtdw-watch --stdin -q q.sql")
    watcher.send([{"n": 1, "m": 5}, {"n": 2, "m": 6}])
    watcher.until([(3,)], "a")
    (rtdw.folder / "q.sql").write_text(
        first + "-- name: b\nselect max(n) from t;\n-- name: c\nselect max(m) from t"
    )
    watcher.until([(2,)], "b")
    eventually(lambda: "c: the values of t.m have gone by" in watcher.stderr)
    assert "c" not in watcher.replica.keys


def test_rows_of_unread_tables_count_only_for_the_position_and_the_transaction(rtdw):
    others = [{"_table": "other", "_op": "insert", "n": value} for value in (1, "no number")]
    lines = [OPEN, *CITIES, *others, COMMIT]
    (rtdw.folder / "whole").write_text(ndjson(lines))
    (rtdw.folder / "cut").write_text(ndjson(lines + others))
    for name, status in (("whole", 0), ("cut", 75)):
        result = rtdw.shell(f"rtdw-watch --stdin 'select count(*) from city' < {name}", status=status)
        assert Replica().read(result.stdout).rows() == [(2,)]
        assert parse(result.stdout)[-1]["_pos"] == "6"


def test_a_window_on_stdin_forgets_old_rows(rtdw):
    def save(minutes):
        (rtdw.folder / "q.sql").write_text(
            f"select count(*) from t where ts > now() - interval {minutes} minute"
        )

    save(5)
    watcher = Watcher(rtdw, "rtdw-watch --stdin -q q.sql")
    watcher.send([{"ts": (datetime.now(UTC) - timedelta(minutes=minutes)).isoformat()} for minutes in (1, 7)])
    watcher.until([(1,)], "q")
    time.sleep(2.2)  # rows are forgotten every two seconds
    save(10)
    eventually(lambda: "the older rows of t have gone by" in watcher.stderr)


def test_a_cursor_sends_only_what_has_changed(rtdw):
    rtdw.load(CITIES + PACKAGES)
    replica = Replica().read(watch(rtdw, ROUTED, "--cursor", "c").stdout)
    assert changes(watch(rtdw, ROUTED, "--cursor", "c").stdout) == []
    rtdw.load([package(6, 2, 101)])
    rtdw.run("sweep")
    output = watch(rtdw, ROUTED, "--cursor", "c").stdout
    assert [line["_op"] for line in parse(output)] == ["open", "schema", "update", "commit"]
    assert replica.read(output).rows() == [("Oslo", 270), ("Rome", 301)]
    edited = ROUTED.replace("100", "130")
    assert replica.read(watch(rtdw, edited, "--cursor", "c").stdout).rows() == [("Oslo", 150), ("Rome", 200)]
    watch(rtdw, "--drop-cursor", "c")
    assert len(changes(watch(rtdw, edited, "--cursor", "c").stdout)) == 2


def test_a_cursor_does_not_pass_what_was_not_written(rtdw):
    rtdw.load(CITIES + PACKAGES)
    rtdw.shell(f'rtdw-watch "{ROUTED}" --cursor c > /dev/full', status=1)
    assert len(changes(watch(rtdw, ROUTED, "--cursor", "c").stdout)) == 2


def test_a_loader_notices_results_that_it_missed(rtdw):
    line = "rtdw-watch 'from city' --cursor c"
    rtdw.load(CITIES)
    rtdw.shell(f"{line} | rtdw-load -w other")
    rtdw.load([{"_table": "city", "zip": 3, "name": "Bern"}])
    rtdw.shell(f"{line} > /dev/null")
    rtdw.load([{"_table": "city", "zip": 4, "name": "Graz"}])
    rtdw.shell(f"{line} | rtdw-load -w other", status=75)
    rtdw.shell(f"rtdw-watch --drop-cursor c && {line} | rtdw-load -w other")
    assert rtdw.value("select count(*) from result", "-w", "other") == 4


def test_thousands_of_queries(rtdw):
    text = "".join(
        f"-- name: q{n}\nselect count(*) from t where n = {n} and s <> 'it''s;{n}';\n" for n in range(3000)
    )
    (rtdw.folder / "q.sql").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    lines = [{"n": 7, "s": "x"}, {"n": 7, "s": "it's;7"}, {"n": 2999, "s": "it's;7"}]
    rows = changes(watch(rtdw, "--stdin", "-q", "q.sql", lines=lines).stdout)
    assert len(rows) == 3000
    assert {row["_table"]: row["count_star()"] for row in rows if row["count_star()"]} == {
        "q7": 1,
        "q2999": 1,
    }


def test_text_is_for_people(rtdw):
    watcher = Watcher(
        rtdw, f"rtdw-watch --stdin --format text 'select zip, name from city' > {rtdw.folder}/out"
    )
    watcher.send(CITIES)
    eventually(lambda: (rtdw.folder / "out").exists() and "  2  Rome" in (rtdw.folder / "out").read_text())
    watcher.send([{"_table": "city", "zip": 2, "name": "Roma\x1b"}])
    eventually(lambda: "update result zip=2 name=Rome → Roma\\x1b" in (rtdw.folder / "out").read_text())


def test_empty_input_succeeds(rtdw):
    assert watch(rtdw, "--stdin", "select count(*) from t").stdout == ""


@pytest.mark.parametrize(
    ("sql", "status", "message"),
    [
        ("select nme from city", 1, '"nme"'),
        ("select * from town", 1, "there is no table town"),
        ("select name::int from city", 1, "result: Conversion Error"),
        ("delete from city", 2, "one SELECT"),
        ("-- name: a\nfrom b;\n-- name: b\nfrom a", 2, "in a circle"),
        ("-- name: a\nfrom city;\n-- name: A\nfrom city", 2, "SQL:3: two queries are named A"),
    ],
)
def test_mistakes_are_named(rtdw, sql, status, message):
    rtdw.load(CITIES)
    done = watch(rtdw, "--", sql, status=status)
    assert message in done.stderr
    assert done.stdout == ""


def test_a_table_that_stdin_never_had_is_named(rtdw):
    done = watch(rtdw, "--stdin", "select * from town", lines=CITIES, status=1)
    assert "On stdin: city" in done.stderr


def test_a_large_transaction_of_a_bag_still_knows_its_rows(rtdw):
    rows = [{"n": n % 2, "text": f"{n:0100000}"} for n in range(800)]
    deletes = [
        rows[0] | {"_op": "delete"},
        rows[799] | {"_op": "delete"},
        {"_op": "delete", "n": 1, "text": "x"},
    ]
    done = watch(rtdw, "--stdin", "select count(*), sum(n) from t", lines=[OPEN, *rows, *deletes, COMMIT])
    assert Replica().read(done.stdout).rows() == [(798, 399)]


def test_a_string_beside_a_number_or_a_time_has_their_common_type_in_a_shared_shape(rtdw):
    conditions = [f"n between '{low}' and 2.5" for low in ("1.4", "0.4")]
    conditions += [f"n in ('{item}', 2.5)" for item in ("1.4", "2")]
    conditions += [f"t::date between '2024-01-0{day} 12:00' and timestamp '2024-01-09'" for day in (1, 2)]
    rtdw.load([{"n": n, "t": f"2024-01-0{n}T00:00:00"} for n in (1, 2, 3)], "--table", "t")
    queries = [f"select n from t where {each}" for each in conditions]
    replica = Replica().read(rtdw.run("watch", ";".join(queries)).stdout)
    for number, sql in enumerate(queries, 1):
        assert replica.rows(f"result_{number}") == sorted(rtdw.rows(sql)), sql


@pytest.mark.parametrize("source", ["--stdin", "-f"])
def test_a_month_that_becomes_30_days_is_a_change_though_sql_calls_them_equal(rtdw, source):
    queries = [
        "select id, term from t",
        "select term from t",
        "select max(term) from t",
        "from result_2 limit 1",
    ]
    schema = {"_op": "schema", "_table": "t", "key": ["id"], "columns": {"id": "bigint", "term": "interval"}}
    rtdw.load([{"_table": "other", "n": 1}])
    watcher = Watcher(rtdw, f"rtdw-watch {source} '{';'.join(queries)}'")
    for term in ("1 month", "30 days"):
        (watcher.send if source == "--stdin" else rtdw.load)([schema, {"_table": "t", "id": 1, "term": term}])
        watcher.until([(1, term)], "result_1")
        assert [watcher.replica.rows(f"result_{number}") for number in (2, 3, 4)] == [[(term,)]] * 3


def test_a_file_of_queries_that_is_not_utf8_is_refused(rtdw):
    (rtdw.folder / "q.sql").write_text("select count(*) from t", "utf-16")
    assert "q.sql:1: this is not UTF-8" in rtdw.run("watch", "--stdin", "-q", "q.sql", status=2).stderr


def test_the_queries_may_come_from_stdin_unless_the_rows_do(rtdw):
    rtdw.load([{"n": 7}], "--table", "t")
    assert Replica().read(rtdw.run("watch", "-q", "-", stdin="from t").stdout).rows() == [(7,)]
    assert "both" in rtdw.run("watch", "--stdin", "-q", "-", stdin="from t", status=2).stderr


def test_a_change_of_case_is_a_change_under_a_collation(rtdw):
    watcher = Watcher(rtdw, "rtdw-watch --stdin --key id 'select name collate nocase from t'")
    for name in ("oslo", "Oslo"):
        watcher.send([{"id": 1, "name": name}])
        watcher.until([(name,)])
