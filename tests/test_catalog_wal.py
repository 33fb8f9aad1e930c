"""The catalog keeps clear of what SQLite's write-ahead log can't do."""

import fcntl
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from rtdw_cli.errors import TryAgain
from rtdw_cli.warehouse import catalog
from rtdw_cli.warehouse.catalog import FILE, Catalog

_IN_USE = 128  # the byte of the index that each connection locks
# It says when it has been refused, and goes on at a word.
_READER = """
import pathlib, sys, time
from rtdw_cli.warehouse.catalog import Catalog
time.sleep = lambda seconds: print("waiting", flush=True) or input()
print(Catalog(pathlib.Path(sys.argv[1])).entry("note", "a"))
"""


@pytest.fixture
def folder(tmp_path):
    Catalog.create(tmp_path / FILE)
    return tmp_path


def test_no_checkpoint_begins_while_another_connection_writes(folder, monkeypatch):
    monkeypatch.setattr(catalog, "_BUSY_SECONDS", 0)
    with closing(Catalog(folder)) as writer:
        leaving = Catalog(folder)
        leaving.put_entry("note", "a", 1)
        written_at = (folder / FILE).stat().st_mtime_ns
        os.utime(folder / FILE, ns=(0, written_at - 10**9))
        with writer.transaction():
            with pytest.raises(TryAgain):
                leaving.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            leaving.close()
            assert (folder / FILE).stat().st_mtime_ns < written_at
        assert writer.entry("note", "a") == 1


def test_a_reader_who_may_not_write_waits_for_a_starting_writers_index(folder):
    if os.geteuid():
        pytest.skip("acting as another user needs root")
    with closing(Catalog(folder)) as writer:
        writer.put_entry("note", "a", 7)
    for path in folder.iterdir():
        os.chown(path, 4243, 4243)
        path.chmod(0o644)
    powerless = ["setpriv", "--bounding-set", "-all", "--inh-caps", "-all"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (folder / f"{FILE}-shm").open("r+b") as index:
        # This is how the first writer leaves it for a moment: in use, and not yet filled.
        index.write(bytes(136))
        index.flush()
        fcntl.lockf(index, fcntl.LOCK_SH, 1, _IN_USE)
        with subprocess.Popen([*powerless, sys.executable, "-c", _READER, folder], **pipes) as reader:
            assert reader.stdout.readline() == "waiting\n"
            with closing(sqlite3.connect(folder / FILE)) as writer:
                writer.execute("PRAGMA user_version")
                assert reader.communicate("\n")[0] == "7\n"
