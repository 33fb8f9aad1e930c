"""Installing, following, pruning, restoring and dropping, all without harm to the application."""

import random
import shutil
import subprocess
import threading
import time
from contextlib import closing

import pytest

from rtdw_cli.sources.sqlite.database import Database
from tests.sqlite_app import App, changes, snapshots
from tests.toolkit import eventually, parse

TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)"
MANY = """
    WITH RECURSIVE s (i) AS (VALUES (2) UNION ALL SELECT i + 1 FROM s WHERE i < 40000)
    INSERT INTO t SELECT i, 0 FROM s
"""


@pytest.fixture
def app(rtdw):
    return App(rtdw)


def logged(app):
    return app.rows("SELECT count(*) FROM _rtdw_changes WHERE a0 NOT NULL")[0][0]


def test_looking_leaves_nothing_behind(rtdw):
    app = App(rtdw, "delete")
    app.run(TABLE)
    untouched = app.path.read_bytes()
    assert "--install-triggers" in rtdw.run("capture", app.url, status=1).stderr
    assert "--install-triggers" in rtdw.run("capture", app.url, "--check", status=1).stderr
    rtdw.run("capture", app.url, "--check", "--install-triggers")
    assert app.path.read_bytes() == untouched

    assert rtdw.shell(f"rtdw-capture {app.url} --install-triggers -f | head -1").stderr == ""
    assert not rtdw.warehouse.exists() and not app.rows("SELECT * FROM _rtdw_readers")
    app.sync()
    app.run("UPDATE t SET n = 1")
    untouched = app.path.read_bytes()
    assert changes(parse(rtdw.run("capture", app.url).stdout), "n") == [("update", 1)]
    assert app.path.read_bytes() == untouched


def test_bad_addresses(rtdw):
    (rtdw.folder / "notes.db").write_text("not a database, " * 20)
    assert "absolute" in rtdw.run("capture", "sqlite://shop.db", status=2).stderr
    assert "no such database" in rtdw.run("capture", f"sqlite://{rtdw.folder}/absent.db", status=1).stderr
    assert "not a database" in rtdw.run("capture", f"sqlite://{rtdw.folder}/notes.db", status=1).stderr
    assert not (rtdw.folder / "absent.db").exists()


def test_the_log_is_pruned_only_as_far_as_every_warehouse_has_stored(app, rtdw):
    app.install(TABLE)
    app.sync(warehouse="second")
    app.run("UPDATE t SET n = 1; UPDATE t SET n = 2")
    app.sync()
    app.sync()
    assert logged(app) == 2
    assert changes(app.sync(warehouse="second"), "n") == [("update", 1), ("update", 2)]
    eventually(lambda: app.sync(warehouse="second") and logged(app) == 0)
    app.run("UPDATE t SET n = 3")  # its entry must not reuse a pruned id
    assert changes(app.sync(), "n") == [("update", 3)]

    assert "second" in rtdw.run("capture", app.url, "--drop").stderr
    assert changes(app.sync(warehouse="second"), "n") == [("update", 3)]
    rtdw.run("capture", app.url, "--drop", "-w", "second")
    assert app.rows("SELECT name FROM sqlite_master") == [("t",), ("sqlite_sequence",)]
    assert "--resync" in rtdw.run("capture", app.url, "--install-triggers", status=1).stderr


def test_a_restored_database_is_noticed_even_when_its_log_has_caught_up(app, rtdw):
    app.install(TABLE)
    shutil.copy(app.path, rtdw.folder / "backup")
    app.run("INSERT INTO t VALUES (2, 0)")
    app.sync()
    shutil.copy(rtdw.folder / "backup", app.path)
    app.run("INSERT INTO t VALUES (3, 0), (4, 0)")
    for options in ([], ["--check"], ["--resync", "t"]):
        assert "--resync" in rtdw.run("capture", app.url, *options, status=1).stderr
    app.sync("--resync")
    app.assert_mirrored()


def test_a_restored_warehouse_is_noticed_and_a_new_one_takes_over(app, rtdw):
    app.install(TABLE)
    shutil.copytree(rtdw.warehouse, rtdw.folder / "backup")
    app.run("UPDATE t SET n = 1")
    eventually(lambda: app.sync() and logged(app) == 0)
    assert "--resync" in rtdw.run("capture", app.url, "-w", "backup", status=1).stderr
    shutil.rmtree(rtdw.warehouse)
    assert snapshots(app.sync()) == ["t"]
    assert len(app.rows("SELECT * FROM _rtdw_readers")) == 1


def test_resync_of_one_table(app, rtdw):
    app.install(f"{TABLE}; CREATE TABLE other (a)")
    assert snapshots(app.sync("--resync t")) == ["t"]
    assert rtdw.value("SELECT count(*) FROM history.t") == 1


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_stalled_pipe_holds_up_no_writer(rtdw, journal):
    app = App(rtdw, journal)
    app.install(TABLE)
    app.run(MANY)
    for options, rows in (("", 39999), ("-w other", 40000)):  # from the log, and as a snapshot
        capture = rtdw.start(f"rtdw-capture {app.url} {options}", stdout=subprocess.PIPE)
        while b'"insert"' not in capture.stdout.readline():
            pass
        with app.connect(timeout=0) as connection:
            connection.execute("UPDATE t SET n = n + 1 WHERE id = 40000")
        rest = changes(parse(capture.stdout.read().decode()), "id", "n")
        assert len(rest) == rows - 1 and rest[-1] == ("insert", 40000, 1 if options else 0)


def test_following_picks_up_new_tables_prunes_and_notices_a_replaced_file(rtdw):
    app = App(rtdw, "delete")
    app.install(TABLE)
    shutil.copy(app.path, rtdw.folder / "backup")
    pipeline = rtdw.start(f"rtdw-capture {app.url} -f | tee stream | rtdw-load", stderr=subprocess.PIPE)
    app.run("UPDATE t SET n = 1")
    eventually(lambda: logged(app) == 0)
    app.run("CREATE TABLE later (a); INSERT INTO later VALUES (1); ALTER TABLE t ADD COLUMN b DEFAULT 5")
    eventually(lambda: rtdw.run("query", "SELECT a, b FROM later, t", status=None).stdout)
    app.assert_mirrored()
    commits = (rtdw.folder / "stream").read_text().count('"commit"')
    eventually(lambda: (rtdw.folder / "stream").read_text().count('"commit"') > commits)
    (rtdw.folder / "backup").rename(app.path)
    assert pipeline.wait() == 1 and b"--resync" in pipeline.stderr.read()


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_kills_lose_nothing_and_split_no_transaction(rtdw, journal):
    app, chance = App(rtdw, journal), random.Random(1)
    app.install(f"{TABLE}; CREATE TABLE ledger (amount INT)")
    done, failures = threading.Event(), []

    def work():
        with app.connect(timeout=30) as connection:
            while not done.wait(0.005):
                try:
                    connection.executescript(
                        "BEGIN; UPDATE t SET n = n + 3; INSERT INTO ledger VALUES (1), (2); COMMIT"
                    )
                except Exception as error:
                    failures.append(error)

    application = threading.Thread(target=work)
    application.start()
    try:
        for attempt in range(5):
            resync = "--resync" if attempt % 2 else ""
            pipeline = rtdw.start(f"rtdw-capture {app.url} -f {resync} | rtdw-load")
            time.sleep(chance.uniform(0.2, 0.8))
            assert rtdw.value("SELECT n - (SELECT coalesce(sum(amount), 0) FROM ledger) FROM t") == 0
            rtdw.stop(pipeline)
    finally:
        done.set()
        application.join()
    assert not failures
    app.sync()
    app.assert_mirrored()


def test_capture_leaves_checkpoints_to_the_application(rtdw):
    app = App(rtdw)
    with app.connect() as application, closing(Database(app.path)) as database:
        application.execute(TABLE.split(";")[0])
        size = app.path.stat().st_size
        database.write(lambda connection: connection.execute("INSERT INTO t VALUES (2, zeroblob(5000000))"))
        assert app.path.stat().st_size == size
