"""Cut connections, kills, restarts, other servers, and logs that do not go on from the position."""

import contextlib
import socket
import threading
import time

import pytest

from tests.mysql.conftest import only_on
from tests.mysql.server import FLAVOURS, Database, numbers, program, running_server
from tests.postgres.conftest import Pipeline
from tests.toolkit import eventually, parse, require

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, name text)"


@contextlib.contextmanager
def cutting_proxy(port, budget):
    """Passes connections on to a local port, and cuts each after so many bytes, until it is mended."""
    mended = threading.Event()

    def pump(source, target, limit):
        with contextlib.suppress(OSError), source, target:
            while data := source.recv(4096):
                limit -= len(data)
                if limit < 0 and not mended.is_set():
                    time.sleep(0.5)  # so that capture has sent on the rows before the cut
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((client.dup(), server.dup(), float("inf")), (server, client, budget)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], mended
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(("server", "follow"), [("mariadb", False), ("mysql", True)], indirect=["server"])
def test_a_connection_cut_inside_a_delete(pipeline, db, rtdw, server, follow):
    db.execute(ITEMS, f"INSERT INTO items SELECT n, repeat('x', 200) FROM {numbers(2001)}")
    pipeline.sync()
    db.execute("DELETE FROM items WHERE id > 1")
    with cutting_proxy(server.port, 200_000) as (port, mended):
        db.url = db.url.replace(str(server.port), str(port))
        if follow:
            pipeline.follow()
            eventually(lambda: (rtdw.folder / "capture.log").exists() and "again" in pipeline.messages())
            mended.set()
            pipeline.await_rows("SELECT id FROM items", [(1,)])
        else:
            assert "lost the connection" in pipeline.sync(status=None).stderr
            assert rtdw.value("SELECT count(*) FROM items") == 2001
            mended.set()
            pipeline.sync()
    pipeline.assert_equal("items")


def test_following_through_migrations_and_a_lost_connection(pipeline, db):
    db.execute("CREATE TABLE bag (n int)")
    pipeline.follow()
    db.execute("INSERT INTO bag VALUES (0)")
    pipeline.await_rows("FROM bag", [(0,)])
    db.execute(
        "FLUSH LOGS; ALTER TABLE bag ADD m int DEFAULT 1", ITEMS, "INSERT INTO items VALUES (1, 'new')"
    )
    pipeline.await_rows("FROM items, bag", [(1, "new", 0, 1)])
    others = "SELECT id FROM information_schema.processlist WHERE db = database() AND id <> connection_id()"
    with db.session() as run:
        for (id_,) in run(f"{others} AND command LIKE 'Binlog%' ORDER BY id DESC LIMIT 1"):
            run(f"KILL {id_}")
    eventually(lambda: "Connecting again" in pipeline.messages())
    db.execute("INSERT INTO bag (n) VALUES (1)")
    pipeline.await_rows("SELECT count(*) FROM bag", [(2,)])


@only_on("mariadb")
def test_an_idle_follower_beats_and_ends_with_its_reader(db, rtdw):
    lines = parse(rtdw.shell(f"rtdw-capture {db.url} -f | head -3", status=None).stdout)
    assert [line["_op"] for line in lines] == ["open", "commit", "commit"]
    assert lines[1]["_ts"] < lines[2]["_ts"] and not rtdw.warehouse.exists()


def test_a_purged_or_reset_log_asks_for_resync(pipeline, db, rtdw, server):
    def purge():
        db.execute("FLUSH LOGS")
        newest = db.rows("SHOW BINARY LOGS")[-1][0]
        eventually(lambda: len(db.execute(f"PURGE BINARY LOGS TO '{newest}'", "SHOW BINARY LOGS")) == 1)

    def reset():
        time.sleep(1)  # a file's time is in seconds
        server.reset_log()

    reset()
    db.execute(ITEMS)
    pipeline.sync()
    # The new log has the same names and ids as the old, and is longer.
    reset()
    db.execute(*(f"INSERT INTO items VALUES ({n}, 'x')" for n in range(20)))
    assert "--resync" in pipeline.sync(status=1).stderr
    pipeline.sync("--resync")
    purge()  # of nothing that is needed, as the ids prove
    db.execute("DELETE FROM items WHERE id = 1")
    assert pipeline.sync().truncated == []
    db.execute("DELETE FROM items WHERE id = 2")
    purge()
    assert "--resync" in rtdw.run("capture", db.url, "--check", status=1).stderr
    assert "--resync" in pipeline.sync(status=1).stderr
    pipeline.sync("--resync")
    pipeline.assert_equal("items")


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.thorough
def test_failing_over_to_a_replica_then_losing_ids_and_checksums(flavour, started, rtdw):
    require(program(flavour), flavour)
    primary = started(flavour)
    primary.reset_log()
    db = primary.database()
    db.execute(ITEMS, "INSERT INTO items VALUES (1, 'a')")
    Pipeline(rtdw, db).sync()
    db.execute("INSERT INTO items VALUES (2, 'b')")
    with running_server(flavour, "--log-slave-updates") as replica:
        admin, copy = Database(replica, "mysql"), Database(replica, db.name)
        follow = (
            "CHANGE MASTER TO master_host = '127.0.0.1', master_port = {}, master_user = 'root',"
            " master_use_gtid = slave_pos"
            if primary.is_mariadb
            else "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_port = {},"
            " source_user = 'root', source_auto_position = 1"
        )
        admin.execute("FLUSH LOGS", follow.format(primary.port), "START REPLICA")
        eventually(
            lambda: admin.value("SELECT count(*) FROM information_schema.tables WHERE table_name = 'items'")
        )
        eventually(lambda: copy.value("SELECT count(*) FROM items") == 2)
        copy.execute("STOP REPLICA; RESET REPLICA ALL", "INSERT INTO items VALUES (3, 'c')")
        pipeline = Pipeline(rtdw, copy)
        assert [line["id"] for line in pipeline.sync().lines if "id" in line] == [2, 3]

        pipeline.follow()
        copy.execute("DELETE FROM items WHERE id = 1")
        pipeline.await_rows("SELECT count(*) FROM items", [(2,)])
        replica.stop()
        replica.start("--binlog-checksum=NONE", *([] if primary.is_mariadb else ["--gtid-mode=OFF"]))
        copy.execute("INSERT INTO items VALUES (4, 'd')")
        pipeline.await_rows("SELECT id FROM items ORDER BY id", [(2,), (3,), (4,)])
        rtdw.stop_all()
        copy.execute("UPDATE items SET name = 'e'")
        assert pipeline.sync().truncated == []
        pipeline.assert_equal("items")
        pipeline.sync("--resync")
        pipeline.assert_equal("items")


@only_on("mysql")
def test_ids_with_tags_fall_back_on_the_place(pipeline, db, server):
    if server.version < (8, 3):
        pytest.skip("this MySQL has no tags")
    db.execute("CREATE TABLE bag (n int)")
    pipeline.sync()
    try:
        for _ in range(2):
            db.execute(
                "INSERT INTO bag VALUES (1); SET gtid_next = 'AUTOMATIC:job'; INSERT INTO bag VALUES (2)"
            )
            assert pipeline.sync().truncated == []
        pipeline.assert_equal("bag")
    finally:
        server.reset_log()
