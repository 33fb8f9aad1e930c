"""Traps and templates on a real server."""

import json
from decimal import Decimal

from tests.events import BAD_TEMPLATES, EVENTS, FLAGS, REJECTS, SHIPPED, SHOP, ship, write_template
from tests.toolkit import eventually

OURS = """SELECT (SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'rtdw%')
    + (SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'rtdw%')"""


def trap(content, prefix="rtdw", transactional="true"):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    return f"SELECT pg_logical_emit_message({transactional}, '{prefix}', '{text}');"


def test_a_trap_is_a_row_of_its_transaction_and_a_bad_one_is_set_aside(pipeline, db, rtdw):
    db.execute(SHOP)
    pipeline.sync()
    db.execute(
        ship(1) + trap({"_table": "paid", "n": 1, "tags": ["a"], "note": None}),
        "BEGIN;" + trap({"_table": "paid", "n": 99}) + "ROLLBACK",
        trap("not ours", prefix="other"),
    )
    rows = [line for line in pipeline.sync().lines if line["_op"] in ("insert", "update")]
    assert [row["_table"] for row in rows] == ["orders", "paid"]
    assert len({(row["_tx"], row["_ts"]) for row in rows}) == 1

    bad = [
        "{oops",
        "",
        '{"n": 1}',
        '{"_table": "paid", "n": "many"}',
        '{"_table": "paid", "_op": "delete", "n": 1}',
        '{"_table": "orders", "id": 9}',
        '{"_table": "rejects", "id": "x"}',
        '{"_table": "nothing", "n": null}',
    ]
    db.execute(
        "".join(map(trap, bad)) + trap({"_table": "paid", "n": 2.5, "note": "é"}) + ship(2),
        "SELECT pg_logical_emit_message(true, 'rtdw', '\\xff00'::bytea)",
        trap('{"_table": "paid", "n": 3}', transactional="false"),
    )
    pipeline.sync(status=65)
    pipeline.sync()
    assert rtdw.rows("SELECT n, tags, note FROM paid ORDER BY n") == [
        (1, ["a"], None),
        (Decimal("2.5"), None, "é"),
    ]
    kept = [line for _, _, line in rtdw.rows(REJECTS)]
    assert sorted(kept) == sorted([*bad, "\\xff\0", '{"_table": "paid", "n": 3}'])
    pipeline.assert_equal("orders")


def test_traps_arrive_once_through_a_backlog_and_a_kill(pipeline, db, rtdw):
    db.execute(SHOP)
    pipeline.sync()
    many = """SELECT pg_logical_emit_message(true, 'rtdw',
        json_build_object('_table', 'seen', 'n', n, 'pad', repeat('x', 1000))::text)
        FROM generate_series({}) n"""
    db.execute(many.format("1, 5000"))
    following = pipeline.follow()
    pipeline.await_rows("SELECT count(*) FROM seen", [(5000,)])
    db.execute(many.format("5001, 6000"))
    rtdw.stop(following)
    pipeline.sync()
    assert rtdw.rows("SELECT count(*), count(DISTINCT n) FROM seen") == [(6000, 6000)]


def test_a_template_from_installing_to_dropping(pipeline, db, rtdw):
    db.execute(SHOP)
    write_template(rtdw, SHIPPED)
    assert "--install-triggers" in rtdw.run("capture", db.url, "--template", "events.toml", status=1).stderr
    rtdw.shell(f"rtdw-capture {db.url} {FLAGS} > looked.ndjson")
    eventually(lambda: not db.traces() and not db.value(OURS))
    pipeline.sync(FLAGS)
    assert rtdw.rows(EVENTS) == []

    db.execute(
        "INSERT INTO invoices VALUES (1, 1, 19.90);"
        + ship(1)
        + "UPDATE customers SET name = 'Ada L' WHERE id = 1",
        "DELETE FROM invoices;" + ship(1),
        f"BEGIN; {ship(2)} ROLLBACK",
    )
    pipeline.sync()
    assert rtdw.rows(EVENTS) == [(1, "Ada", Decimal("19.90"))]

    write_template(
        rtdw, SHIPPED.replace("i.total", "array[1.5] as list, date '2020-01-02' as day, true as ok")
    )
    pipeline.sync("--template events.toml", status=1)
    pipeline.sync(FLAGS)
    pipeline.sync("--resync")
    db.execute("SET DateStyle = German;" + ship(2))
    pipeline.sync("--template events.toml")
    assert rtdw.rows(EVENTS)[1:] == [(2, "Bo", None, ["1.5"], "2020-01-02", True)]

    db.execute("ALTER TABLE orders DISABLE TRIGGER USER")
    assert "order_shipped yields no events" in pipeline.sync().stderr
    rtdw.run("capture", db.url, "--drop")
    assert not db.traces() and not db.value(OURS)


def test_a_bad_template_is_refused_before_anything_is_installed(db, rtdw):
    db.execute(SHOP)
    for text, words in BAD_TEMPLATES:
        write_template(rtdw, text)
        assert words in rtdw.run("capture", db.url, *FLAGS.split(), status=2).stderr
    assert words in rtdw.run("capture", db.url, *FLAGS.split(), "--check", status=1).stderr
    assert not db.traces() and not db.value(OURS) and db.value("SELECT count(*) FROM orders") == 4


def test_no_write_fails_and_every_failure_is_kept(pipeline, db, rtdw):
    clerk = f"clerk_{db.name}"
    db.execute(SHOP, f"CREATE ROLE {clerk}; GRANT SELECT, UPDATE ON orders TO {clerk}")
    db.execute("INSERT INTO orders VALUES (5, 9, 'new'), (6, 1, 'new')")
    risky = "1 / (new.id - 2) as share, pg_sleep(case new.id when 6 then 60 else 0 end)::text as nap"
    write_template(rtdw, SHIPPED.replace("i.total", risky))
    pipeline.sync(FLAGS)
    db.execute(f"SET ROLE {clerk};" + ship(1), ship(2), ship(5))
    db.execute("SET statement_timeout = '1s'", ship(6))
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK invoices")
        db.execute(ship(3))
    db.execute("DROP TABLE invoices", ship(4), "ALTER TABLE orders DROP COLUMN status")
    db.execute("UPDATE orders SET customer_id = 2 WHERE id = 1")
    pipeline.sync(status=65)
    assert rtdw.rows("SELECT id, name FROM order_shipped") == [(1, "Ada")]
    reasons = {json.loads(line)["key"]["id"]: reason for _, reason, line in rtdw.rows(REJECTS)}
    expected = {
        1: "status",
        2: "by zero",
        3: "lock timeout",
        4: "invoices",
        5: "no row",
        6: "statement timeout",
    }
    assert all(words in reasons[order] for order, words in expected.items()), reasons
    pipeline.assert_equal("orders")
