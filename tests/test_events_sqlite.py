"""Templates on SQLite, and the file that holds them."""

import json
import random
from collections import Counter
from decimal import Decimal

import pytest

from tests.events import BAD_TEMPLATES, EVENTS, FLAGS, REJECTS, SHIPPED, SHOP, ship, write_template
from tests.sqlite_app import App
from tests.toolkit import eventually


@pytest.fixture
def app(rtdw):
    app = App(rtdw)
    app.run(SHOP)
    write_template(rtdw, SHIPPED)
    return app


def sync_with_failures(app):
    app.rtdw.shell(f"rtdw-capture {app.url} | rtdw-load", status=65)


def test_a_template_from_installing_to_dropping(app, rtdw):
    assert "--install-triggers" in rtdw.run("capture", app.url, "--template", "events.toml", status=1).stderr
    app.sync(FLAGS)
    assert rtdw.rows(EVENTS) == []
    app.run(f"""
        BEGIN; INSERT INTO invoices VALUES (1, 1, 19.90); {ship(1)} COMMIT;
        REPLACE INTO customers VALUES (7, 'Ada'); DELETE FROM invoices; {ship(1)}
        ALTER TABLE customers ADD COLUMN city DEFAULT 'Oslo';
        BEGIN; {ship(2)} ROLLBACK;
    """)
    app.sync()
    assert rtdw.rows(EVENTS) == [(1, "Ada", Decimal("19.90"))]

    write_template(rtdw, SHIPPED.replace("new.id, c.name, i.total", "new.*, c.city"))
    app.sync(FLAGS)
    app.run(ship(2))
    app.sync()
    assert rtdw.rows(EVENTS)[1:] == [(2, None, None, 2, "shipped", "Oslo")]
    rtdw.run("capture", app.url, "--drop")
    assert not app.rows("SELECT name FROM sqlite_master WHERE name LIKE '%rtdw%'")


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_contexts_are_what_a_trigger_would_have_seen(rtdw, journal):
    app, dice = App(rtdw, journal), random.Random(5)
    query = """select new.id, (select max(name) from customers where id = new.customer_id) as name,
        count(*) as invoices, sum(order_id) as mix from invoices"""
    app.run(f"""{SHOP} CREATE TABLE seen (id, name, invoices, mix);
        CREATE TRIGGER oracle AFTER UPDATE ON orders BEGIN INSERT INTO seen {query}; END""")
    write_template(rtdw, f'[moved]\ntable = "orders"\non = ["update"]\ncontext = """{query}"""')
    app.sync(FLAGS)

    def work():
        statements = [
            "REPLACE INTO customers VALUES ({0}, 'n{1}')",
            "UPDATE OR REPLACE customers SET name = 'n{1}' WHERE id = {0}",
            "INSERT OR IGNORE INTO customers VALUES ({0}, 'n{1}')",
            "REPLACE INTO invoices VALUES ({0}, {1}, 1)",
            "DELETE FROM invoices WHERE id = {0}",
            "UPDATE orders SET customer_id = {1} WHERE id = {0}",
        ]
        app.run(";".join(dice.choice(statements).format(*dice.choices(range(1, 6), k=2)) for _ in range(300)))

    def has_all():
        return rtdw.value("SELECT count(*) FROM moved") >= len(app.rows("SELECT * FROM seen"))

    work()
    following = rtdw.start(f"rtdw-capture {app.url} -f | rtdw-load")
    eventually(has_all)
    work()
    eventually(has_all)
    work()
    rtdw.stop(following)
    app.sync()
    assert Counter(rtdw.rows("SELECT id, name, invoices, mix FROM moved")) == Counter(
        app.rows("SELECT * FROM seen")
    )


def test_no_write_fails_and_every_failure_is_kept(app, rtdw):
    write_template(rtdw, SHIPPED.replace("i.total", "json(iif(new.id = 2, '{', '1')) as risky"))
    app.sync(FLAGS)
    app.run(ship(1) + ship(2) + "DELETE FROM customers WHERE id = 2;" + ship(3))
    sync_with_failures(app)
    app.run("DROP TABLE invoices; UPDATE orders SET customer_id = 1;" + ship(4))
    sync_with_failures(app)
    assert rtdw.rows("SELECT id, name FROM order_shipped") == [(1, "Ada")]
    reasons = {json.loads(line)["key"]["id"]: reason for _, reason, line in rtdw.rows(REJECTS)}
    assert reasons == {2: "malformed JSON", 3: "its context gave no row", 4: "no such table: invoices"}

    app.run("CREATE TABLE copy AS SELECT * FROM orders; DROP TABLE orders; ALTER TABLE copy RENAME TO orders")
    sync_with_failures(app)
    assert rtdw.value("SELECT count(*) FROM rejects WHERE reason LIKE 'orders was migrated%'") == 1


def test_a_bad_template_is_refused_before_anything_is_installed(app, rtdw):
    misspelled = [("[a", "not TOML"), (SHIPPED.replace("when", "if"), "unknown field")]
    for text, words in [*misspelled, *BAD_TEMPLATES]:
        write_template(rtdw, text)
        assert words in rtdw.run("capture", app.url, *FLAGS.split(), status=2).stderr
    write_template(rtdw, SHIPPED)
    checked = rtdw.run("capture", app.url, *FLAGS.split(), "--check", "--exclude", "invoices", status=1)
    assert "invoices, which is not captured" in checked.stderr
    assert not app.rows("SELECT name FROM sqlite_master WHERE name LIKE '%rtdw%'")


def test_the_log_is_pruned_under_writes_that_never_pause(app, rtdw):
    app.sync("--install-triggers")
    rtdw.start(f"rtdw-capture {app.url} -f | rtdw-load")

    def write_and_look():
        app.run("UPDATE orders SET customer_id = customer_id + 1")
        return app.rows("SELECT min(id) FROM _rtdw_changes")[0][0] > 100

    eventually(write_and_look)
