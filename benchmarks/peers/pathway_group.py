"""pathway_group.py INPUT OUTPUT: a standing GROUP BY over the orders, with its changes as NDJSON."""

import sys

import pathway as pw


class Order(pw.Schema):
    city: str
    total: float


pw.set_license_key(None)  # its telemetry needs a key, or a monitoring server
pw.set_monitoring_config(server_endpoint=None)
orders = pw.io.jsonlines.read(sys.argv[1], schema=Order, mode="static")
sales = orders.groupby(orders.city).reduce(
    orders.city, orders=pw.reducers.count(), sales=pw.reducers.sum(orders.total)
)
pw.io.jsonlines.write(sales, sys.argv[2])
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
