"""Large snapshots resume through rtdw-order, which still lets no child be seen before its parent."""

from tests.holds import held_files, is_visible
from tests.test_order import CUSTOMERS, FOREIGN_KEY, ORDERS, REFERENCE, commit, customer, opening, order
from tests.toolkit import eventually, ndjson, parse


def hold(source, id_):
    return {"_op": "hold", "_source": source, "_id": id_, "_pos": "1"}


def resuming(source, id_):
    return [*opening(source, _resumes=id_), {"_op": "resume", "_source": source, "_id": id_}]


def snapshot(schema, *rows):
    return [schema, {"_op": "truncate", "_table": schema["_table"]}, *rows]


def save(rtdw, crm, shop):
    for name, lines in (("crm", crm), ("shop", shop)):
        (rtdw.folder / name).write_text(ndjson(lines))


def load(rtdw, crm, shop, flags=""):
    save(rtdw, crm, shop)
    rtdw.shell(f"rtdw-order crm shop {flags} | rtdw-load")


def kill_when_saved(rtdw, crm, shop, rows, flags=""):
    save(rtdw, crm, shop)
    rtdw.load([])
    process = rtdw.start(f"rtdw-order <(cat crm; sleep 99) <(cat shop; sleep 99) {flags} | rtdw-load")
    eventually(lambda: status(rtdw, "source", "snapshot_rows") == rows)
    rtdw.stop(process)


def status(rtdw, kind, field):
    return {it["name"]: it[field] for it in parse(rtdw.run("status").stdout) if it["kind"] == kind}


def test_both_sources_are_saved_and_own_their_tables(rtdw):
    empty = CUSTOMERS | {"_table": "leads"}
    crm = [
        *opening("crm"),
        *snapshot(empty),
        *snapshot(CUSTOMERS, customer(1)),
        hold("crm", "a"),
        customer(2),
    ]
    shop = [*opening("shop"), *snapshot(ORDERS, order(1, 1)), hold("shop", "b")]
    kill_when_saved(rtdw, crm, shop, {"crm": 1, "shop": 1})
    assert not is_visible(rtdw, "customers")
    crm = [*resuming("crm", "a"), *commit("crm", 5, customer(2))]
    load(rtdw, crm, [*resuming("shop", "b"), order(2, 2), hold("shop", "c"), *commit("shop", 6, order(3, 1))])
    assert rtdw.rows("SELECT (SELECT count(*) FROM customers), count(*) FROM orders") == [(2, 3)]
    assert status(rtdw, "table", "source") == {"customers": "crm", "leads": "crm", "orders": "shop"}
    assert not held_files(rtdw)


def test_children_are_saved_only_once_their_parents_have_come(rtdw):
    shop = [*opening("shop"), *snapshot(ORDERS | FOREIGN_KEY, order(1, 1)), hold("shop", "b")]
    crm = [*opening("crm"), *snapshot(CUSTOMERS, customer(1)), hold("crm", "a")]
    kill_when_saved(rtdw, crm, shop, {"crm": 1})
    # Only the held part has the parent, and says what its key is. The children need not end to be saved.
    crm = [*resuming("crm", "a"), *commit("crm", 9)]
    flag = "--reference orders.customer_id=customers"
    kill_when_saved(rtdw, crm, shop, {"crm": None, "shop": 1}, flag)
    load(rtdw, opening("crm", "9"), [*resuming("shop", "b"), *commit("shop", 5, order(2, 1))], flag)
    assert rtdw.value("SELECT count(*) FROM orders") == 2
    assert rtdw.rows("SELECT DISTINCT o._seq > c._seq FROM history.orders o, history.customers c") == [
        (True,)
    ]


def test_a_snapshot_steps_aside_for_another_source_many_times(rtdw):
    rtdw.shell("mkfifo crm shop; touch stream")
    process = rtdw.start(f"rtdw-order crm shop {REFERENCE} --max-wait 0 2> log | tee stream | rtdw-load")
    with (rtdw.folder / "crm").open("w", 1) as crm, (rtdw.folder / "shop").open("w", 1) as shop:
        crm.write(ndjson([*opening("crm"), *commit("crm", 1, CUSTOMERS, customer(0))]))
        shop.write(ndjson([*opening("shop"), *snapshot(ORDERS)]))
        for n in range(1, 70):  # often enough to overflow a line number that doubled each time
            shop.write(ndjson([order(n, 0), hold("shop", f"h{n}")]))
            eventually(lambda n=n: f'"h{n}"' in (rtdw.folder / "stream").read_text())
            crm.write(ndjson(commit("crm", 1 + n, customer(n))))
            eventually(lambda n=n: f'"_pos": "{1 + n}"' in (rtdw.folder / "stream").read_text())
        assert not is_visible(rtdw, "orders")
        shop.write(ndjson(commit("shop", 99, order(70, 0))))
    assert process.wait() == 0
    assert rtdw.rows("SELECT count(*), count(DISTINCT _seq) FROM history.orders") == [(70, 1)]
    assert rtdw.value("SELECT count(*) FROM customers") == 70
