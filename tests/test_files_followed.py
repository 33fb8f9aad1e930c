"""Files that grow, rotate and are replaced: each line arrives once."""

import os
import re
import subprocess
import sys

import pytest

from rtdw_cli.trap import emit
from tests.toolkit import ROOT, eventually, ndjson

HOUR = 3600


def append(path, content, age=0):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    if age:
        then = path.stat().st_mtime - age
        os.utime(path, (then, then))


def events(*numbers):
    return ndjson({"n": number} for number in numbers)


def loaded(rtdw, table="app"):
    result = rtdw.run("query", f"select n from {table} order by n", "--format", "csv", status=None)
    return [int(line) for line in result.stdout.split()[1:]]


def cron(rtdw, address="app.log"):
    return rtdw.shell(f"rtdw-capture {address} | rtdw-load")


@pytest.fixture
def log(rtdw):
    append(rtdw.folder / "app.log", events(1, 2))
    return rtdw.folder / "app.log"


def test_only_what_is_new_and_looking_consumes_nothing(rtdw, log):
    cron(rtdw)
    append(log, events(3))
    assert re.findall(r'"n": (\d)', rtdw.run("capture", "app.log").stdout) == ["3"]
    cron(rtdw)
    cron(rtdw, log)
    assert loaded(rtdw) == [1, 2, 3]


def test_two_files_with_one_header_and_a_reused_inode(rtdw):
    (drop := rtdw.folder / "drop").mkdir()
    for name in ("a.csv", "b.csv"):
        append(drop / name, "n,m\n1,x\n", age=HOUR)
    cron(rtdw, "drop --table app")
    for old, new, content in (("a.csv", "c.csv", "n,m\n2,x\n3,x\n"), ("b.csv", "d.csv", "n,m\n1,x\n")):
        (drop / old).rename(drop / new).write_text(content)
    cron(rtdw, "drop --table app")
    (drop / "c.csv").rename(drop / "renamed.csv")
    cron(rtdw, "drop --table app")
    assert loaded(rtdw) == [1, 1, 1, 2, 3]


def test_truncated_and_refilled_past_the_old_offset(rtdw, log):
    cron(rtdw)
    log.write_text(events(3, 4, 5))
    cron(rtdw)
    assert loaded(rtdw) == [1, 2, 3, 4, 5]


def test_replaced_by_a_longer_copy_or_edited_in_the_middle(rtdw, log):
    log.write_text(events(*range(1000, 3000)))
    cron(rtdw, "app.log --key n")
    rtdw.shell("""cp app.log new; echo '{"n": 3000}' >> new; mv new app.log""")
    assert rtdw.run("capture", "app.log").stdout.count('"insert"') == 1
    log.write_text(log.read_text().replace("2000", "9999"))
    cron(rtdw)
    assert loaded(rtdw) == [*range(1000, 3001), 9999]


@pytest.mark.parametrize("address", ["app.log", "'app.log*'"])
def test_copy_and_truncate(rtdw, log, address):
    cron(rtdw, address)
    append(log, events(3))
    rtdw.shell("cp app.log app.log.1")
    append(log, events(4))
    cron(rtdw, address)  # between the copying and the truncation
    log.write_text(events(5))
    cron(rtdw, address)
    append(log, events(6))
    rtdw.shell("gzip app.log.1; mv app.log.1.gz app.log.2.gz; cp app.log app.log.1")
    log.write_text(events(7))
    cron(rtdw, address)
    assert loaded(rtdw) == [1, 2, 3, 4, 5, 6, 7]


def test_two_rotations_between_runs_and_an_older_one_left_alone(rtdw, log):
    append(rtdw.folder / "app.log.9", events(0), age=HOUR)
    cron(rtdw)
    append(log, events(3))
    rtdw.shell("gzip < app.log > app.log.2.gz; rm app.log")
    append(rtdw.folder / "app.log.1", events(4))
    append(log, events(5))
    cron(rtdw)
    cron(rtdw)
    assert loaded(rtdw) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "first", "rest"),
    [
        ("t.ndjson", b'{"n":1,"s":"x"}\n{"n":2,"s":"a\\n\xc3', b'\xa9"}\n'),
        ("t.csv", b'n,s\n1,x\n2,"a\n\xc3', b'\xa9"\n'),
        ("t.csv", b"n,s\n1,x\n2", b',"a\n\xc3\xa9"'),
    ],
)
def test_half_a_line_and_the_rest_later(rtdw, name, first, rest):
    append(rtdw.folder / name, first)
    cron(rtdw, name)
    append(rtdw.folder / name, rest, age=10)
    cron(rtdw, name)
    assert rtdw.rows("from t order by n") == [(1, "x"), (2, "a\né")]


def test_a_last_csv_line_that_looked_whole_is_taken_back(rtdw):
    for more, expected in (
        ("s,n\r\nx,1\r\ny,2", [1, 2]),
        ("5", [1, 25]),
        ("\r\nz,3", [1, 3, 25]),
        ("0\r\nz,4\r\n", [1, 4, 25, 30]),
    ):
        append(rtdw.folder / "app.csv", more, age=10)
        cron(rtdw, "app.csv")
        assert loaded(rtdw) == expected


def test_a_quote_left_open_in_an_abandoned_file_costs_one_line(rtdw):
    append(rtdw.folder / "app.csv", 'n,s\n1,x\n2,"oops\n3,x\n', age=HOUR)
    rtdw.shell("rtdw-capture app.csv | rtdw-load", status=65)
    assert loaded(rtdw) == [1, 3]


def test_following_through_rotations_and_a_kill(rtdw, log):
    line = "rtdw-capture app.log -f | rtdw-load"
    follower = rtdw.start(line)
    eventually(lambda: loaded(rtdw) == [1, 2])
    with log.open("a", buffering=1) as writer:
        log.rename(rtdw.folder / "app.log.1")
        append(log, events(3))
        eventually(lambda: 3 in loaded(rtdw))
        writer.write(events(4))
        (rtdw.folder / "app.log.1").unlink()
        writer.write(events(5))
    eventually(lambda: 5 in loaded(rtdw))
    append(log, events(6))
    rtdw.shell("cp app.log app.log.1; : > app.log")
    append(log, events(7))
    rtdw.stop(follower)
    append(log, events(8))
    cron(rtdw)
    assert loaded(rtdw) == [1, 2, 3, 4, 5, 6, 7, 8]


def test_an_event_that_json_lacks_does_not_fail_the_application(rtdw):
    for number in (float("nan"), 1):
        emit(rtdw.folder / "spool.ndjson", "app", n=number)
    rtdw.shell("rtdw-capture spool.ndjson | rtdw-load", status=65)
    assert loaded(rtdw) == [1]
    assert '"n": NaN' in rtdw.value("select line from rejects")


def test_many_writers_of_a_spool_never_interleave(rtdw):
    """Lines far longer than any atomic write, from the function and from the manual's shell line."""
    [shell_emit] = re.findall(r"^emit\(\) .*", (ROOT / "docs/files.md").read_text(), re.MULTILINE)
    python = (
        "import runpy, sys; emit = runpy.run_path(sys.argv[1])['emit']\n"
        "for n in range(50): emit('spool.ndjson', 'app', n=n, text='é' * 20_000)"
    )
    shell = (
        shell_emit
        + """
        for n in $(seq 0 49); do
            emit spool.ndjson "$(printf '{"_table":"app","n":%d,"text":"%020000d"}' $n 0)"
        done"""
    )
    commands = [
        [sys.executable, "-I", "-S", "-c", python, ROOT / "rtdw_cli/trap.py"],
        ["bash", "-c", shell],
    ] * 3
    (rtdw.folder / "spool.ndjson").touch()
    rtdw.start("rtdw-capture spool.ndjson -f | rtdw-load")
    assert [each.wait() for each in [subprocess.Popen(each, cwd=rtdw.folder) for each in commands]] == [0] * 6
    eventually(lambda: len(loaded(rtdw)) >= 300)
    assert rtdw.rows("select length(text), count(*), sum(n) from app group by 1") == [(20_000, 300, 6 * 1225)]
