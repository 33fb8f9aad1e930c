"""A kill before each step of a cycle, with consumers that take files away."""

import itertools
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.staged import picked, take

# For each line of input, forks a real run that is killed at that step: a commit, or a touch of the drafts.
KILLER = """
import os, signal, sys
from contextlib import contextmanager
import rtdw_cli.serving.stage.schedule
from rtdw_cli.commands.main import main
from rtdw_cli.warehouse.catalog import Catalog

def step():
    global steps
    steps -= 1
    if not steps:
        os.kill(os.getpid(), signal.SIGKILL)

def audit(event, arguments):
    if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "open") and "drafts" in str(arguments[0]):
        step()

@contextmanager
def transaction(self, writing=True, real=Catalog.transaction):
    with real(self, writing):
        yield
        if writing:
            step()

for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    steps, *arguments = line.split()
    steps, sys.argv = int(steps), ["rtdw-stage", *arguments]
    sys.addaudithook(audit)
    Catalog.transaction = transaction
    main()
"""

FAILING_LOG = """
import os, signal, sys, time
from rtdw_cli.commands.main import main
from rtdw_cli.warehouse.following.lanes import Lane

def start(*arguments, real=Lane.start, **options):
    yield next(real(*arguments, **options))
    if how == "error":
        raise OSError("unreadable")
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)

how, sys.argv, Lane.start = sys.argv[1], ["rtdw-stage", "out"], start
main()
"""


@pytest.fixture
def stage(rtdw):
    """Runs rtdw-stage, and tells whether it was killed. Step 0 never comes."""
    command = [sys.executable, "-c", KILLER]
    env = rtdw.env | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(rtdw.folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=rtdw.folder, env=env, text=True, **pipes) as killer:

        def run(step, arguments):
            print(step, arguments, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return bool(status)

        yield run


def load(rtdw, n):
    rtdw.load([{"_table": "a", "n": n}, {"_table": "b", "n": n}])


def grab(folder, received, may_repeat=()):
    """Take whatever is visible, with no wait for a manifest. No file may come twice."""
    for path in folder.glob("[!.]*"):
        if path.name in received:
            assert path.name in may_repeat and path.read_bytes() == received[path.name]
        received[path.name] = path.read_bytes()
        path.unlink()
    for name in (name for name in received if name.startswith("manifest")):
        assert all(entry["name"] in received for entry in json.loads(received[name])["files"])


@pytest.mark.parametrize("clears_drafts", [False, True])
@pytest.mark.thorough
def test_a_kill_at_any_step_loses_and_doubles_nothing(rtdw, stage, clears_drafts):
    load(rtdw, 1)
    shutil.copytree(rtdw.warehouse, rtdw.folder / "before")
    load(rtdw, 2)
    outcomes = set()
    for step in itertools.count(1):
        out, received = rtdw.folder / f"out{step}", {}
        # To save a load each time, the feed's entries move to a copy that has had the second one.
        first, second = (
            shutil.copytree(rtdw.folder / name, rtdw.folder / f"{name}{step}")
            for name in ("before", "warehouse")
        )
        was_killed = stage(step, f"{out} -w {first}")
        grab(out, received)
        outcomes.add(len(received))
        carry_entries(first, second)
        may_repeat = []
        if clears_drafts:  # then the one file that was moving may come again, under its name and the same
            shutil.rmtree(out)
            may_repeat = sorted(received, key=lambda name: (name.startswith("manifest"), name))[-1:]
        else:
            stage(step % 5 + 1, f"{out} -w {second}")  # recovery is killed too
            grab(out, received)
        assert not stage(0, f"{out} -w {second}")
        grab(out, received, may_repeat)
        assert not any(out.iterdir())

        for name, data in received.items():
            (out / name).write_bytes(data)
        cycles = take(out)
        assert not any(out.iterdir())
        assert [manifest["cycle"] for manifest, _ in cycles] in ([1], [1, 2])
        for table in "ab":
            assert [n for _, files in cycles for (n,) in picked(files[table], "n")] == ["1", "2"]
        if not was_killed:
            break
    assert step > 15 and outcomes == {0, 1, 2, 3}


def carry_entries(source, target):
    with closing(sqlite3.connect(target / "catalog.db")) as catalog, catalog:
        catalog.execute("ATTACH ? AS source", [str(source / "catalog.db")])
        catalog.execute("INSERT OR REPLACE INTO entries SELECT * FROM source.entries")


def test_overlapping_runs_stage_each_change_once(rtdw):
    load(rtdw, 1)
    rtdw.shell(
        "for n in 1 2 3; do rtdw-stage out & pids+=($!); done; for p in ${pids[@]}; do wait $p || exit; done"
    )
    assert [manifest["rows"] for manifest, _ in take(rtdw.folder / "out")] == [2]


def test_a_full_disk_fails_the_cycle_and_the_next_run_has_it(rtdw):
    rtdw.load([{"n": n, "text": "x" * 500} for n in range(3000)], "--table", "t")
    assert "disk is full" in rtdw.shell("ulimit -f 1000; rtdw-stage out", status=1).stderr
    assert not any((rtdw.folder / "out").iterdir())
    rtdw.run("stage", "out")
    assert [(manifest["cycle"], manifest["rows"]) for manifest, _ in take(rtdw.folder / "out")] == [(1, 3000)]


def test_a_failure_to_read_the_log_is_never_taken_for_its_end(rtdw):
    rtdw.run("load", "--table", "t", stdin="".join(f'{{"n":{n}}}\n' for n in range(100_000)))
    (rtdw.folder / "failing.py").write_text(FAILING_LOG)
    rtdw.shell("python failing.py error", status=1)
    assert rtdw.shell("python failing.py signal", status=None).returncode > 128
    assert not any((rtdw.folder / "out").iterdir())
