"""Addresses, users, and servers that are not ready."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rtdw_cli.errors import TryAgain
from rtdw_cli.sources.mysql import snapshot
from rtdw_cli.sources.mysql.position import present_place
from rtdw_cli.sources.mysql.server import Server
from tests.mysql.conftest import only_on
from tests.toolkit import eventually


@only_on("mariadb")
def test_no_snapshot_begins_while_an_xa_commit_may_be_under_way(db, monkeypatch, setting):
    """However long it stalls between the log and the engine. Only the lock tells that from one at rest."""
    user = f"{db.name}@'127.0.0.1'"
    db.execute(
        f"CREATE TABLE items (id int PRIMARY KEY); CREATE USER {user}; GRANT SELECT ON items TO {user}",
        "XA START 'x'; INSERT INTO items VALUES (1); XA END 'x'; XA PREPARE 'x'",
    )
    monkeypatch.setattr(snapshot, "_LULL_SECONDS", 0.01)
    monkeypatch.setattr(snapshot, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(snapshot, "_LONG_STATEMENTS", "SELECT 0")

    def seen(user="root"):
        with snapshot.open_snapshot(Server(db.url_for(user)), lambda *_: None) as taken:
            assert taken.place == present_place(taken.db) and taken.gtids
            return taken.db.rows("SELECT id FROM items")

    assert seen() == []
    with pytest.raises(TryAgain, match="XA RECOVER"):
        seen(db.name)

    # With no replica to answer, a commit waits after it is logged.
    for name, value in (("wait_point", "AFTER_SYNC"), ("timeout", 300_000), ("enabled", 1)):
        setting(f"rpl_semi_sync_master_{name}", value)
    logged = db.rows("SHOW MASTER STATUS")
    with ThreadPoolExecutor() as threads:
        threads.submit(db.execute, "XA COMMIT 'x'")
        try:
            eventually(lambda: db.rows("SHOW MASTER STATUS") != logged)
            with pytest.raises(TryAgain):
                seen()
        finally:
            setting("rpl_semi_sync_master_enabled", 0)
    assert seen() == [(1,)]


@only_on("mariadb")
def test_the_log_as_later_versions_write_it(pipeline, db, setting):
    """From 11.4, events inside a transaction have no offset. From 12.3, a row event may be of a new kind."""
    db.execute("CREATE TABLE items (id int PRIMARY KEY)")
    setting("binlog_checksum", "NONE")
    pipeline.sync()
    for id_, kind, copied in ((1, 23, []), (2, 172, ["items"])):
        [(file, place, *_)] = db.rows("SHOW MASTER STATUS")
        db.execute(f"INSERT INTO items VALUES ({id_})", "FLUSH BINARY LOGS")
        with (db.server.data / file).open("r+b") as log:
            for _, start, name, *_ in db.rows(f"SHOW BINLOG EVENTS IN '{file}' FROM {place}"):
                if name in ("Annotate_rows", "Table_map", "Write_rows_v1"):
                    os.pwrite(log.fileno(), bytes(4), start + 13)
                if name == "Write_rows_v1":
                    os.pwrite(log.fileno(), bytes([kind]), start + 4)
        assert pipeline.sync().truncated == copied
        pipeline.assert_equal("items")


@only_on("mysql")
def test_following_outlasts_offline_mode(pipeline, db, setting):
    user = f"{db.name}@'127.0.0.1'"
    db.execute(
        "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)",
        f"CREATE USER {user}; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}",
    )
    db.url = db.url_for(db.name)
    pipeline.follow()
    pipeline.await_rows("SELECT id FROM items", [(1,)])
    setting("offline_mode", 1)
    assert "offline" in pipeline.rtdw.run("capture", db.url, status=75).stderr
    db.execute("INSERT INTO items VALUES (2)")
    setting("offline_mode", 0)
    pipeline.await_rows("SELECT id FROM items ORDER BY id", [(1,), (2,)])


def test_check_names_each_remedy_and_capture_refuses(db, rtdw, setting):
    db.execute("CREATE TABLE fine (id int PRIMARY KEY); CREATE TABLE scratch (n int) ENGINE=MEMORY")
    rtdw.run("capture", db.url, "--check", "--exclude", "scratch")
    assert "ENGINE=InnoDB" in rtdw.run("capture", db.url, status=1).stderr
    setting("binlog_format", "MIXED")
    setting("binlog_row_image", "MINIMAL")
    said = rtdw.run("capture", db.url, "--check", status=1).stderr
    assert "binlog_format = ROW" in said and "binlog_row_image = FULL" in said and "--exclude" in said
    assert rtdw.run("capture", db.url, "--exclude", "scratch", status=1).stdout == ""
    rtdw.run("capture", db.url, "--drop")


def test_the_least_privileges_and_the_places_for_a_password(pipeline, db, rtdw):
    user = f"{db.name}@'127.0.0.1'"
    db.execute(
        "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1)",
        "CREATE TABLE b (a int, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE)",
        "INSERT INTO b VALUES (1)",
        f"CREATE USER {user} IDENTIFIED BY 'sé/cret'; GRANT SELECT ON {db.name}.* TO {user}",
    )
    said = rtdw.run("capture", db.url_for(f"{db.name}:wrong-word"), status=1).stderr
    assert "MYSQL_PWD" in said and "wrong-word" not in said
    assert "cret" not in rtdw.run("capture", db.url_for(f"{db.name}:sé/cret"), status=2).stderr
    said = rtdw.run("capture", db.url_for(f"{db.name}:sé%2Fcret"), "--check", status=1).stderr
    db.execute(said[said.index("GRANT") :])
    db.url = db.url_for(db.name)
    (rtdw.folder / ".my.cnf").write_text('[client]\npassword = "sé/cret"\n')
    assert "cret" not in str(pipeline.sync().lines)
    (rtdw.folder / ".my.cnf").unlink()
    rtdw.env["MYSQL_PWD"] = "sé/cret"
    db.execute("DELETE FROM a")
    pipeline.sync()
    assert rtdw.rows("FROM b") == []


@only_on("mysql")
def test_odd_names_stay_names(pipeline, db, rtdw, server):
    db.execute("CREATE TABLE `a``b.c; é` (`x``y` int, `%s ?` int, PRIMARY KEY (`%s ?`, `x``y`))")
    db.url = f"'mariadb://root@/{db.name}?socket={server.folder}/socket'"
    assert pipeline.sync().lines[1]["key"] == ["%s ?", "x`y"]
    db.execute(
        "INSERT INTO `a``b.c; é` VALUES (1, 1); TRUNCATE `a``b.c; é`; INSERT INTO `a``b.c; é` VALUES (2, 3)"
    )
    pipeline.sync()
    assert rtdw.query('FROM "a`b.c; é"') == [{"x`y": 2, "%s ?": 3}]


@only_on("mysql")
def test_tls_is_verified_on_request(db, rtdw, server):
    rtdw.run("capture", f"{db.url}?ssl-ca={server.data}/ca.pem", "--check")
    assert "CERTIFICATE" in rtdw.run("capture", f"{db.url}?ssl-mode=verify_ca", "--check", status=1).stderr


@only_on("mariadb")
def test_a_table_that_cannot_be_captured_does_not_stop_the_others(pipeline, db):
    db.execute("CREATE TABLE fine (id int PRIMARY KEY) ENGINE=Aria")
    pipeline.sync()
    db.execute("CREATE TABLE past (n int) WITH SYSTEM VERSIONING; INSERT INTO fine VALUES (1)")
    assert "past is system-versioned" in pipeline.sync(status=1).stderr
    pipeline.assert_equal("fine")


@only_on("mariadb")
def test_tls_that_is_required_is_not_done_without(db, rtdw):
    assert "SSL is required" in rtdw.run("capture", f"{db.url}?ssl-mode=required", status=1).stderr
