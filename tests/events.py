"""A shop and a template that read the same in PostgreSQL and SQLite."""

SHOP = """
CREATE TABLE customers (id integer PRIMARY KEY, name text UNIQUE);
CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer, status text);
CREATE TABLE invoices (id integer PRIMARY KEY, order_id integer, total decimal(12,2));
INSERT INTO customers VALUES (1, 'Ada'), (2, 'Bo');
INSERT INTO orders VALUES (1, 1, 'new'), (2, 2, 'new'), (3, 2, 'new'), (4, 1, 'new');
"""
SHIPPED = '''
[order_shipped]
table = "orders"
on = "update"
when = "new.status = 'shipped' and old.status <> 'shipped'"
context = """
select new.id, c.name, i.total  -- it's 100% of {them}
from customers c left join invoices i on i.order_id = new.id
where c.id = new.customer_id;
"""
'''
FLAGS = "--template events.toml --install-triggers"
EVENTS = "SELECT * FROM order_shipped ORDER BY id"
REJECTS = "SELECT table_name, reason, line FROM rejects"
BAD_TEMPLATES = [
    (SHIPPED.replace('"orders"', '"order"'), "table order"),
    (SHIPPED.replace("c.name", "c.nam"), "c.nam"),
    (SHIPPED.replace("old.status", "old.state"), "old.state"),
    (SHIPPED.replace("c.name", "c.id"), "two columns named id"),
    (SHIPPED.replace("order_shipped", "customers"), "a table of this name"),
    (SHIPPED.replace("customer_id;", "customer_id; delete from orders"), "template order_shipped"),
]


def write_template(rtdw, text):
    (rtdw.folder / "events.toml").write_text(text)


def ship(order):
    return f"UPDATE orders SET status = 'shipped' WHERE id = {order};"
