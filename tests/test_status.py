"""rtdw-status: its figures, checks and metrics, the live screen, and the manual's crontab and unit."""

import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from rtdw_cli.amounts import short_count, short_size, short_time
from tests.postgres_server import running_server
from tests.toolkit import ROOT, eventually, parse, require

SHOP = shlex.quote(str(ROOT / "sample_data" / "shop.py"))


def status(rtdw, kind, *arguments):
    return [line for line in parse(rtdw.run("status", *arguments).stdout) if line["kind"] == kind]


def problems(rtdw, *arguments):
    checked = rtdw.run("status", "--check", *arguments, status=None)
    assert checked.returncode == bool(checked.stdout) and checked.stderr == ""
    return checked.stdout.splitlines()


def source(name, age, rows=(), **gauges):
    sent = (datetime.now(UTC) - timedelta(hours=age)).isoformat()
    return [
        {"_op": "open", "_source": name, "_after": None},
        *rows,
        {"_op": "commit", "_source": name, "_pos": "p1", "_ts": sent, "_gauges": gauges},
    ]


def test_partitions_cursors_and_the_last_sweep(rtdw):
    rtdw.load([{"id": id_} for id_ in range(100)], "--table", "t", "--key", "id")
    assert status(rtdw, "warehouse")[0]["last_sweep_at"] is None
    rtdw.run("tail", "--cursor", "audit")
    rtdw.load([{"id": id_} for id_ in range(30)], "--table", "t")
    rtdw.run("sweep")
    rtdw.load([{"id": id_} for id_ in range(7)], "--table", "t")
    overview, table, cursor = parse(rtdw.run("status").stdout)
    assert (overview["seq"], overview["last_sweep_seq"], overview["rejects"]) == (3, 2, 0)
    counts = [table[name] for name in ("realtime_rows", "static_rows", "history_rows", "changes")]
    assert counts == [7, 100, 30, 137]
    on_disk = sum(file.stat().st_size for file in rtdw.warehouse.rglob("*.parquet"))
    assert (
        table["static_bytes"] + table["history_bytes"]
        == on_disk
        == overview["bytes"] - table["realtime_bytes"]
    )
    assert (cursor["command"], cursor["name"], cursor["seq"], cursor["behind"]) == ("tail", "audit", 1, 2)
    assert re.search(r"\nt +7 .* 100 .* 30 ", rtdw.run("status", "--format", "table").stdout)
    assert problems(rtdw) == problems(rtdw, "--max-cursor-lag", "1h") == []
    assert problems(rtdw, "--max-cursor-lag", "0")[0].startswith("cursor tail:audit: 2 behind")


def test_lag_and_held_log(rtdw):
    rtdw.load(source("late", 2, held_bytes=3e9))
    rtdw.load(source("ahead", -5, held_rows=4))
    rtdw.load([{"_op": "open", "_source": "new", "_after": None, "_token": "t"}])
    ahead, late, new = status(rtdw, "source")
    assert 0 <= ahead["lag_seconds"] < 3600 and 7200 <= late["lag_seconds"] < 10800
    assert (ahead["held_rows"], late["held_bytes"], late["position"], new["lag_seconds"]) == (
        4,
        3e9,
        "p1",
        None,
    )
    assert problems(rtdw) == ["source late: holds back 3 GB of log, over 1 GB."]
    found = problems(rtdw, "--max-lag", "1h", "--max-held", 4000)
    assert [line.split(":")[0] for line in found] == ["source late", "source new"] and "over 1h" in found[0]
    assert problems(rtdw, "--max-lag", "1h", "--source", "ahead", "--source", "gone") == [
        "source gone: it has never been loaded."
    ]


def test_a_postgres_source_tells_its_lag_and_log(rtdw):
    with running_server() as server:
        shop = server.database()
        shop.execute("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
        pipeline = rtdw.start(f"rtdw-capture {shop.url} --name shop -f | rtdw-load")

        def reported():
            lines = parse(rtdw.run("status", status=None).stdout)
            return [line for line in lines if line.get("held_bytes") is not None]

        [found] = eventually(reported)
        rtdw.stop(pipeline)
    assert found["name"] == "shop" and 0 <= found["lag_seconds"] < 3600
    assert problems(rtdw, "--max-lag", "1h") == [] and len(problems(rtdw, "--max-lag", "0")) == 1


def test_a_silent_source_is_a_problem_unasked_only_if_it_keeps_a_log(rtdw):
    rtdw.load([*source("database", 0, held_rows=0), *source("file", 0)])
    with closing(sqlite3.connect(rtdw.warehouse / "catalog.db")) as catalog, catalog:
        catalog.execute("UPDATE entries SET body = json_set(body, '$.stored_at', ?)", [time.time() - 90_000])
    [found] = problems(rtdw)
    assert found.startswith("source database: no heartbeat for 1d1h")


def test_rejects_and_lost_files_are_problems(rtdw):
    rtdw.load([{"n": 1}, {"n": "x"}, {"n": "y"}], "--table", "t", status=65)
    assert [line[:10] for line in problems(rtdw)] == ["rejects: 2"]
    rtdw.run("sweep")
    rtdw.run("load", "--type", "n=text", "--replay-rejects")
    assert problems(rtdw) == [] and [table["name"] for table in status(rtdw, "table")] == ["t"]
    files = list(rtdw.warehouse.rglob("*.parquet"))
    for file in files:
        file.unlink()
    assert [line for line in problems(rtdw) if "missing" in line] == problems(rtdw) and len(
        problems(rtdw)
    ) == len(files)


def test_prometheus_text_keeps_names_as_text(rtdw):
    name = 'a"b\\\n[red]\x1b'
    rtdw.load(source(name, 2, [{"_table": name, "n": 1}], held_bytes=5))
    rtdw.run("tail", "--cursor", name)
    samples, declared = {}, []
    for line in rtdw.run("status", "--format", "prometheus", "--max-lag", "1h").stdout.split("\n")[:-1]:
        if typed := re.fullmatch(r"# TYPE (\w+) (gauge|counter)", line):
            declared.append(typed[1])
        elif not line.startswith("# HELP "):
            metric, labels, value = re.fullmatch(
                r'(\w+)\{((?:\w+="(?:[^"\\]|\\["\\n])*",?)+)\} ([\d.]+)', line
            ).groups()
            assert metric == declared[-1]
            samples[metric, labels.partition(",")[2]] = float(value)
    escaped = 'a\\"b\\\\\\n[red]\x1b'
    assert samples["rtdw_table_rows", f'table="{escaped}",partition="realtime"'] == 1
    assert (samples["rtdw_source_held_bytes", f'source="{escaped}"'], samples["rtdw_problems", ""]) == (5, 1)
    manual = (ROOT / "docs" / "status.md").read_text(encoding="utf-8")
    assert len(set(declared)) == len(declared) and all(f"`{metric}`" in manual for metric in declared)
    shown = rtdw.run("status", "--format", "table").stdout
    assert "[red]" in shown and "\x1b" not in shown
    assert len(problems(rtdw, "--max-lag", "1h")) == 1


def test_mistakes(rtdw):
    assert "no warehouse" in rtdw.run("status", "--check", status=1).stderr
    for arguments in (("--max-lag", "soon"), ("--check", "-f"), ("-f", "--format", "prometheus")):
        rtdw.run("status", *arguments, status=2)
    assert not rtdw.warehouse.exists()


def test_following_on_a_pipe_gives_rates(rtdw):
    rtdw.load([{"n": 1}], "--table", "t")
    follower = rtdw.start("rtdw-status -f --interval 50ms", stdout=subprocess.PIPE)
    follower.stdout.readline()
    rtdw.load([{"n": 2}], "--table", "t")
    table = next(each for line in follower.stdout if (each := parse(line.decode())[0]).get("changes") == 2)
    assert table["changes_per_second"] > 0
    follower.stdout.close()
    assert follower.wait(60) == 0


@pytest.mark.parametrize(
    ("short", "cases"),
    [
        (short_count, {0: "0", 99_999: "99,999", 100_000: "100k", 999_999: "1M", 12_345_678: "12.3M"}),
        (short_size, {0: "0 B", 999: "999 B", 1000: "1 kB", 999_499: "999 kB", 999_600: "1 MB"}),
        (short_time, {-1: "0s", 0.44: "0.4s", 59.7: "1m", 310: "5m10s", 3605: "1h", 187_200: "2d4h"}),
    ],
)
def test_short_amounts(short, cases):
    assert {amount: short(amount) for amount in cases} == cases


@pytest.fixture
def tmux(rtdw, tmp_path_factory):
    require(shutil.which("tmux"), "tmux")
    rtdw.env["LC_ALL"] = "C.UTF-8"
    program = ["tmux", "-f", "/dev/null", "-S", str(tmp_path_factory.mktemp("tmux") / "socket")]
    yield lambda *arguments: rtdw.shell(shlex.join([*program, *arguments])).stdout
    rtdw.shell(shlex.join([*program, "kill-server"]), status=None)


def watch(tmux, rtdw, line):
    tmux(
        "new",
        "-d",
        "-x",
        "80",
        "-y",
        "24",
        f"PATH={shlex.quote(rtdw.env['PATH'])}; {line}; echo ended $?; read",
    )


def screen_with(tmux, pattern):
    return eventually(lambda: re.search(pattern, shown := tmux("capture-pane", "-p")) and shown)


def test_the_live_screen_fits_and_puts_the_busiest_table_first(rtdw, tmux):
    names = [f"table_with_a_very_long_name_{number}" for number in range(40)]
    rtdw.load(source("shop", 2, [{"_table": name, "n": 1} for name in names], held_bytes=2e9))
    watch(tmux, rtdw, "rtdw-status -f --interval 200ms")
    screen_with(tmux, r"and \d+ more")
    rtdw.load([{"n": 1}], "--table", "zebra")
    lines = screen_with(tmux, r"changes/s *\nzebra .*█").splitlines()
    assert len(lines) == 24 and "commits/s" in lines[0] and "holds back 2 GB" in lines[-1]
    assert any(re.fullmatch(r"shop +2h\S* +\S+ ago +2 GB +\+0ms +█+", line) for line in lines)


def test_the_live_demo_shows_orders_and_stops_all_that_it_started(rtdw, tmux):
    watch(
        tmux,
        rtdw,
        f"trap : INT; bash {shlex.quote(str(ROOT / 'sample_data' / 'demo-live.sh'))} {rtdw.folder}",
    )
    screen_with(tmux, r"(?s)\norders [^\n]*█.*tail:audit.*No problems")
    tmux("send-keys", "C-c")
    assert "rtdw-" not in screen_with(tmux, "ended 0")
    folder = shlex.quote(str(rtdw.folder / "demo-live"))
    eventually(lambda: not rtdw.shell(f"find /proc/*/cwd -maxdepth 0 -lname {folder}", status=None).stdout)


def test_the_manuals_unit_and_crontab_work(rtdw):
    manual = (ROOT / "docs" / "operations.md").read_text()
    manual = manual.replace("/var/lib/rtdw", str(rtdw.folder)).replace("/mnt", str(rtdw.folder))
    unit, crontab = (re.search(rf"```{kind}\n(.*?)```", manual, re.S)[1] for kind in ("ini", "crontab"))
    for name, prefix in (("shop", ""), ("till", "till_")):
        capture = f'rtdw-capture "sqlite://$PWD/{name}.db" --install-triggers | rtdw-load --prefix "{prefix}"'
        rtdw.shell(f"python {SHOP} open {name}.db --orders 5 && {capture}")
        rtdw.shell(f"python {SHOP} trade {name}.db --orders 3")

    def is_level(name, table):
        with closing(sqlite3.connect(rtdw.folder / f"{name}.db")) as shop:
            return (
                rtdw.rows(f"select id from {table} order by id")
                == shop.execute("select id from orders order by id").fetchall()
            )

    start = re.search("ExecStart=(.*)", unit)[1].replace("$$", "$")
    rtdw.shell(f"SOURCE=sqlite:///absent/shop.db {start}", status=1)  # the loader's own status is 0
    service = rtdw.start(f"SOURCE=sqlite://$PWD/shop.db {start}")
    eventually(lambda: is_level("shop", "orders"))
    rtdw.env |= {name: value for name, value in re.findall(r"^(\w+)=(.*)", crontab, re.M) if name != "PATH"}
    jobs = [line.split(None, 5)[5] for line in crontab.splitlines() if re.match(r"[\d*]", line)]
    for job in jobs:
        done = rtdw.shell(f"set +o pipefail; {job}")
        assert "%" not in job and done.stdout + done.stderr == ""
    rtdw.stop(service, signal.SIGTERM)
    assert is_level("till", "till_orders") and any((rtdw.folder / "outbox").iterdir())
    assert "rtdw_last_sweep_timestamp_seconds" in (rtdw.folder / "metrics" / "rtdw.prom").read_text()
