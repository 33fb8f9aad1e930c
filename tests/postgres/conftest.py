"""Fixtures for the PostgreSQL tests, and a pipeline from a database to the warehouse."""

import subprocess
from collections import Counter

import pytest

from tests.postgres_server import programs, running_server
from tests.toolkit import eventually, parse, require

FAST = {"fsync": "off", "autovacuum": "off", "wal_writer_delay": "10ms"}


@pytest.fixture(scope="module")
def server():
    require(programs(), "PostgreSQL")
    with running_server(**FAST) as running:
        yield running


@pytest.fixture
def own_server():
    """For a test that stops or reconfigures it."""
    require(programs(), "PostgreSQL")
    with running_server(**FAST) as running:
        yield running


@pytest.fixture
def db(server, rtdw):
    database = server.database()
    yield database
    rtdw.stop_all()
    database.drop_slots()


@pytest.fixture
def pipeline(rtdw, db):
    return Pipeline(rtdw, db)


class Pipeline:
    def __init__(self, rtdw, db):
        self.rtdw, self.db = rtdw, db

    def sync(self, flags="", status=0):
        """Capture and load once. Returns the result, with the stream's lines in `lines`."""
        line = f"rtdw-capture {self.db.url} {flags} | tee stream.ndjson | rtdw-load"
        result = self.rtdw.shell(line, status=status)
        result.lines = parse((self.rtdw.folder / "stream.ndjson").read_text())
        result.truncated = [line["_table"] for line in result.lines if line["_op"] == "truncate"]
        return result

    def follow(self, flags=""):
        line = f"rtdw-capture {self.db.url} -f {flags} 2>> capture.log | rtdw-load"
        return self.rtdw.start(line, stdout=subprocess.DEVNULL)

    def messages(self):
        return (self.rtdw.folder / "capture.log").read_text()

    def await_rows(self, query, expected):
        def has_them():
            result = self.rtdw.run("query", query, status=None)
            return [tuple(row.values()) for row in parse(result.stdout)] == expected

        eventually(has_them)

    def assert_equal(self, *tables):
        """For tables of integers and text, whose values need no conversion to be compared."""
        for table in tables:
            query = f"SELECT * FROM {table}"
            assert Counter(self.rtdw.rows(query)) == Counter(self.db.rows(query)), table
