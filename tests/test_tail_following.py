"""rtdw-tail's cursors, following, and lines for people."""

import contextlib
import os
import pty
import re
import signal
import subprocess
from pathlib import Path

from tests.test_tail import changes, history, load
from tests.toolkit import eventually, parse


def put(rtdw, *ids, table="t"):
    rtdw.load([{"id": id_} for id_ in ids], "--table", table, "--key", "id")


def ids(rtdw, *arguments):
    return [change[3]["id"] for change in changes(rtdw.run("tail", *arguments).stdout)]


def on_terminal(rtdw, line):
    screen, terminal = pty.openpty()
    process = rtdw.start(line, stdout=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # its end is an error
        while data := file.read(4096):
            shown += data
    assert process.wait() == 0
    return shown.decode()


def test_a_cursor_goes_on_where_it_stopped(rtdw):
    put(rtdw, 1, 2)
    assert ids(rtdw, "--cursor", "all") == [1, 2]
    assert ids(rtdw, "--cursor", "new", "-n", 0) == ids(rtdw, "--cursor", "placed", "--from", 2) == []
    put(rtdw, 3, 4)
    assert ids(rtdw, "--cursor", "new", "-n", 0) == ids(rtdw, "--cursor", "placed") == [3, 4]
    assert "follows all tables" in rtdw.run("tail", "t", "--cursor", "all", status=2).stderr
    rtdw.run("tail", "--drop-cursor", "placed")
    listed = parse(rtdw.run("tail", "--list-cursors").stdout)
    assert [(each["name"], each["seq"], each["behind"]) for each in listed] == [("all", 1, 1), ("new", 2, 0)]
    rtdw.shell("rtdw-tail --cursor all > /dev/full", status=1)
    assert ids(rtdw, "--cursor", "all") == [3, 4]
    assert ids(rtdw, "--cursor", "all") == ids(rtdw, "--cursor", "late", "--from", "now") == []
    put(rtdw, 5)
    assert ids(rtdw, "--cursor", "late") == [5]


def test_a_loader_notices_what_a_cursor_wrote_elsewhere(rtdw):
    copy = "rtdw-tail --cursor c {} | rtdw-load -w copy"
    put(rtdw, 1)
    rtdw.shell(copy.format(""))
    put(rtdw, 2)
    assert ids(rtdw, "--cursor", "c") == [2]
    put(rtdw, 3)
    assert "the warehouse is at 1" in rtdw.shell(copy.format(""), status=75).stderr
    rtdw.shell(copy.format("--from 2"))
    assert rtdw.rows("select id from history.t order by id", "-w", "copy") == [(1,), (2,), (3,)]


def test_following_gives_every_change_once_through_sweeps_and_new_tables(rtdw):
    transactions, expected = history(2, 30)
    rtdw.load([], "--table", "none")
    follower = rtdw.start("exec rtdw-tail -f --cursor live > out")
    out = rtdw.folder / "out"
    for start in range(0, 30, 10):
        load(rtdw, transactions, start, start + 10)
        rtdw.run("sweep")
    rtdw.load([{"_table": "a", "id": 50, "extra": True}])
    eventually(lambda: '"seq":31' in rtdw.run("tail", "--list-cursors").stdout)
    assert rtdw.stop(follower, signal.SIGTERM) == 128 + signal.SIGTERM
    *found, last = changes(out.read_text())
    for *_, row, old in found:  # a follower that lags already knows the new column
        assert not row.pop("extra", None) and not (old or {}).pop("extra", None)
    assert found == expected and last[3]["extra"] is True
    rtdw.run("load", "out", "-w", "copy")
    assert rtdw.query("from a order by id", "-w", "copy") == rtdw.query("from a order by id")


def test_a_follower_waits_for_its_table_and_ends_with_its_reader(rtdw):
    put(rtdw, 1)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    follower = rtdw.start("rtdw-tail -f later --rows-only | head -n 1", **pipes)
    assert b"no table later yet" in follower.stderr.readline()
    put(rtdw, 2, table="later")
    assert follower.wait(60) == 0
    assert parse(follower.stdout.read().decode())[0]["id"] == 2


def test_a_signal_ends_a_long_query_quietly(rtdw):
    put(rtdw, 1)
    endless = "(select sum(hash(range)) from range(1e15::bigint)) > 0"
    tail = rtdw.start(f"exec rtdw-tail --where 'id = 1 and {endless}'", stderr=subprocess.PIPE)
    stat = Path(f"/proc/{tail.pid}/stat")
    eventually(lambda: int(stat.read_text().split()[13]) > os.sysconf("SC_CLK_TCK"))  # a second of CPU
    tail.terminate()
    assert tail.wait(60) == 128 + signal.SIGTERM
    assert tail.stderr.read() == b""


def test_a_terminal_gets_the_last_ten_changes_in_colour(rtdw):
    rows = [{"_ts": "2027-01-02T09:00:00Z", "id": id_, "city": "Oslo", "n": 1} for id_ in range(12)]
    rtdw.load(rows, "--table", "t", "--key", "id")
    rtdw.load([rows[3] | {"city": "New York"}, rows[4] | {"_op": "delete"}], "--table", "t")
    rtdw.env |= {"TERM": "xterm", "NO_COLOR": ""}
    coloured = on_terminal(rtdw, "rtdw-tail --tz Europe/Oslo")
    assert "\x1b[31mdelete" in coloured
    plain = on_terminal(rtdw, "NO_COLOR=1 rtdw-tail --tz Europe/Oslo")
    assert re.sub(r"\x1b\[\d+m", "", coloured) == plain and len(plain.splitlines()) == 10
    assert plain.splitlines()[-3:] == [
        "2027-01-02 10:00:00 #1 insert t id=11 city=Oslo n=1",
        '2027-01-02 10:00:00 #2 update t id=3 city=Oslo → "New York"',
        "2027-01-02 10:00:00 #2 delete t id=4 city=Oslo n=1",
    ]
