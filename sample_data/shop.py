"""A small shop in SQLite, which knows nothing of rtdw. Its data is generated, from a seed.

shop.py open shop.db               make it, with two days of orders
shop.py trade shop.db --orders 50  take so many orders, and ship and cancel some
shop.py trade shop.db --rate 20    take so many a second, until stopped
shop.py sample                     print orders.ndjson
"""

import argparse
import itertools
import json
import random
import sqlite3
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

CITIES = {"Lisbon": 8, "Berlin": 6, "Dublin": 4, "Oslo": 3, "Prague": 2, "Vienna": 1}  # by share of customers
PRODUCTS = [
    ("Espresso beans, 1 kg", "coffee", 18.50),
    ("Filter roast, 1 kg", "coffee", 21.00),
    ("Decaf beans, 500 g", "coffee", 11.25),
    ("Green tea, 250 g", "tea", 9.80),
    ("Black tea, 250 g", "tea", 7.40),
    ("Oat milk, 12 l", "dairy-free", 16.90),
    ("Paper cups, 500", "supplies", 24.00),
    ("Filter papers, 200", "supplies", 5.60),
]
CUSTOMERS = 120
HISTORY = timedelta(days=2)


def open_shop(shop: sqlite3.Connection, orders: int, now: datetime) -> None:
    dice = random.Random(0)
    shop.executescript(Path(__file__).with_name("shop.sql").read_text())
    with shop:
        cities = dice.choices(list(CITIES), list(CITIES.values()), k=CUSTOMERS)
        customers = [(f"CAFE-{number:03}", city) for number, city in enumerate(cities, 1)]
        shop.executemany("INSERT INTO customers (code, city) VALUES (?, ?)", customers)
        shop.executemany("INSERT INTO products (name, category, price) VALUES (?, ?, ?)", PRODUCTS)
        for left in range(orders, 0, -1):
            serve(shop, dice, now - HISTORY * left / orders)


def trade(shop: sqlite3.Connection, orders: int | None, rate: float | None) -> None:
    dice = random.Random(shop.execute("SELECT max(id) FROM orders").fetchone()[0])
    for _ in itertools.islice(itertools.count(), orders):
        with shop:
            serve(shop, dice, datetime.now(UTC))
        if rate:
            time.sleep(1 / rate)


def serve(shop: sqlite3.Connection, dice: random.Random, now: datetime) -> None:
    """Take one order. Most times ship the oldest that waits, and now and then cancel it."""
    take_order(shop, dice, now)
    (oldest,) = shop.execute("SELECT min(id) FROM orders WHERE status = 'placed'").fetchone()
    luck = dice.random()
    if luck < 0.05:
        shop.execute("DELETE FROM order_lines WHERE order_id = ?", (oldest,))
        shop.execute("DELETE FROM orders WHERE id = ?", (oldest,))
    elif luck < 0.9:
        shop.execute("UPDATE orders SET status = 'shipped' WHERE id = ?", (oldest,))


def take_order(shop: sqlite3.Connection, dice: random.Random, now: datetime) -> None:
    basket = dice.sample(
        shop.execute("SELECT id, price FROM products ORDER BY id").fetchall(), dice.randint(1, 3)
    )
    lines = [(product, dice.randint(1, 6), price) for product, price in basket]
    total = round(sum(quantity * price for _, quantity, price in lines), 2)
    order = shop.execute(
        "INSERT INTO orders (customer_id, city, status, total, ordered_at)"
        " SELECT id, city, 'placed', ?, ? FROM customers WHERE id = ?",
        (total, f"{now:%Y-%m-%d %H:%M:%S}", dice.randint(1, CUSTOMERS)),
    ).lastrowid
    shop.executemany("INSERT INTO order_lines VALUES (?, ?, ?, ?)", [(order, *line) for line in lines])


def print_sample(shop: sqlite3.Connection) -> None:
    open_shop(shop, 300, datetime(2027, 1, 1))
    shop.row_factory = sqlite3.Row
    for order in shop.execute("SELECT * FROM orders ORDER BY id"):
        print(json.dumps(dict(order), separators=(",", ":")))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["open", "trade", "sample"])
    parser.add_argument("database", nargs="?", default=":memory:")
    parser.add_argument("--orders", type=int)
    parser.add_argument("--rate", type=float)
    options = parser.parse_args()
    with closing(sqlite3.connect(options.database, timeout=60)) as shop, suppress(KeyboardInterrupt):
        if options.action == "open":
            open_shop(shop, options.orders or 2000, datetime.now(UTC))
        elif options.action == "trade":
            trade(shop, options.orders, options.rate)
        else:
            print_sample(shop)


if __name__ == "__main__":
    main()
