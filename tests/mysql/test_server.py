"""Addresses, users, and servers that are not ready."""

from rtdw_cli.sources.mysql import snapshot
from rtdw_cli.sources.mysql.position import present_place
from rtdw_cli.sources.mysql.server import Server
from tests.mysql.conftest import only_on


@only_on("mariadb")
def test_a_snapshot_starts_over_if_an_xa_commit_may_have_been_under_way(db, monkeypatch):
    db.execute("CREATE TABLE items (id int PRIMARY KEY)")
    with db.session() as run:
        run("XA START 'x'; INSERT INTO items VALUES (1); XA END 'x'; XA PREPARE 'x'")

        def commit(*_):
            if run("XA RECOVER"):
                run("XA COMMIT 'x'")

        for lull in (2, 0):  # with none, it begins under the lock
            monkeypatch.setattr(snapshot, "_LULL_SECONDS", lull)
            with snapshot.open_snapshot(Server(db.url), commit) as taken:
                assert taken.db.rows("SELECT id FROM items") == [(1,)]
                assert taken.place == present_place(taken.db) and taken.gtids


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
