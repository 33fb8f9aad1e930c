"""After any changes, runs, sweeps and kills, an aggregate equals its SQL run from scratch."""

import json
import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import pytest

from tests.toolkit import parse, thorough

COLUMNS = {
    "orders": {
        "id": "bigint",
        "shop": "integer",
        "status": "varchar",
        "total": "decimal(12,2)",
        "ratio": "double",
        "ts": "timestamptz",
    },
    "shops": {"id": "bigint", "city": "varchar", "note": "varchar"},
}
CLOCKS_GO_BACK = datetime(2022, 11, 6, 7, tzinfo=UTC)
CHICAGO = ZoneInfo("America/Chicago")
# The select list, the rest of the SQL, and the grains.
AGGREGATES = {
    "sales": (
        "status, count(*) n, count(total) priced, sum(total) total, round(avg(total), 9) mean,"
        " min(total) low, max(ratio) high, sum(ratio) ratios",
        "from orders where shop is distinct from 4 group by all",
        ["15m", "1h", "1d", "1w", "1mo"],
    ),
    "cities": (
        "upper(city) city, sum(total * 2) twice, count(distinct status) kinds, median(total) middle,"
        " round(stddev(total), 6) spread",
        "from orders join shops on shops.id = shop group by all having count(*) > 1",
        ["1h", "1mo"],
    ),
    "anywhere": (
        "city, count(*) n, max(ts) latest",
        "from orders left join shops s on s.id = shop group by all",
        [],
    ),
    "everything": ("count(*) n, sum(shop) shops, min(status) status", "from orders", []),
}


def bucket(grain, moment):
    if moment is None:
        return None
    local = datetime.fromisoformat(moment).astimezone(CHICAGO)
    midnight = local.replace(hour=0, minute=0, fold=0)
    start = {
        "15m": local.replace(minute=local.minute // 15 * 15),
        "1h": local.replace(minute=0),
        "1d": midnight,
        "1w": midnight - timedelta(local.weekday()),
        "1mo": midnight.replace(day=1),
    }[grain]
    return int(start.timestamp())


class Source:
    def __init__(self, chance):
        self.chance = chance
        self.tables = {"orders": {}, "shops": {}}

    def changes(self):
        chance = self.chance
        for table, count, keys in (
            ("orders", chance.choice([1, 5, 40]), 60),
            ("shops", chance.choice([0, 0, 3]), 5),
        ):
            rows = self.tables[table]
            if chance.random() < 0.08:
                rows.clear()
                yield {"_table": table, "_op": "truncate"}
            for key in (chance.randrange(keys) for _ in range(count)):
                if chance.random() < 0.25:
                    rows.pop(key, None)
                    yield {"_table": table, "_op": "delete", "id": key}
                else:
                    rows[key] = {"id": key, **self._values(table)}
                    yield {"_table": table, **rows[key]}

    def _values(self, table):
        pick = self.chance.choice
        if table == "shops":
            return {"city": pick(["Oslo", "oslo", "Rome", "", None]), "note": pick("ab")}
        minutes = pick([-40, -25, -5, 0, 20, 35, 600, -9000, -60000, 40000])
        return {
            "shop": pick([0, 1, 2, 3, 4, None]),
            "status": pick(["new", "paid", None]),
            "total": pick([f"{self.chance.randrange(-999, 9999) / 100:.2f}", "8.00", None]),
            "ratio": pick([0.5, -0.25, 1024.0, 3.0, "NaN", None]),
            "ts": pick([(CLOCKS_GO_BACK + timedelta(minutes=minutes)).isoformat()] * 9 + [None]),
        }

    def expected(self):
        with duckdb.connect() as db:
            db.execute("SET TimeZone = 'UTC'")
            grains = AGGREGATES["sales"][2]
            for table, columns in COLUMNS.items():
                rows = list(self.tables[table].values())
                if table == "orders":
                    columns = columns | {f"in_{grain}": "bigint" for grain in grains}
                    rows = [
                        row | {f"in_{grain}": bucket(grain, row["ts"]) for grain in grains} for row in rows
                    ]
                listed = ", ".join(f"(row->>'{name}')::{type_} AS {name}" for name, type_ in columns.items())
                db.execute(
                    f"CREATE TABLE {table} AS SELECT {listed} FROM unnest(?::JSON::JSON[]) t(row)",
                    [json.dumps(rows)],
                )
            return Counter(
                line
                for level, grain, (listed, rest, _) in levels()
                for (line,) in db.execute(
                    as_lines(level, f"select {f'in_{grain}, ' * bool(grain)}{listed} {rest}")
                ).fetchall()
            )


def levels():
    for name, aggregate in AGGREGATES.items():
        for grain in aggregate[2] or [None]:
            yield f"{name}_{grain}" if grain else name, grain, aggregate


def as_lines(level, sql):
    return f"select '{level} ' || row(*columns(*))::varchar as line from ({sql})"


def found(rtdw, *options):
    timed = "epoch(bucket)::bigint, * exclude (bucket, is_open)"
    sql = ";".join(
        as_lines(level, f"select {timed if grain else '*'} from agg.{level}") for level, grain, _ in levels()
    )
    return Counter(row["line"] for row in rtdw.query(sql, *options))


@pytest.mark.parametrize("seed", [1, *thorough(2)])
def test_an_aggregate_equals_its_sql_run_from_scratch(rtdw, seed):
    chance = random.Random(seed)
    source = Source(chance)
    schemas = [
        {"_op": "schema", "_table": table, "key": ["id"], "columns": each} for table, each in COLUMNS.items()
    ]
    rtdw.load([*schemas, *(source.changes() if seed % 2 else [])])
    timing = "-- time: ts\n-- grain: {}\n-- tz: America/Chicago\n"
    rtdw.run(
        "agg", "add", "-q", "-",
        stdin="".join(
            f"-- name: {name}\n{timing.format(','.join(grains)) * bool(grains)}select {listed} {rest};\n"
            for name, (listed, rest, grains) in AGGREGATES.items()
        ),
    )  # fmt: skip
    for step in range(8):
        rtdw.load(source.changes())
        if chance.random() < 0.4:
            rtdw.run("sweep")
        if step % 4 == 1:
            running = rtdw.start("rtdw-agg run")
            time.sleep(chance.uniform(0.3, 0.8))
            rtdw.stop(running)
        elif step % 2 == 0:
            rtdw.run("agg", "run")
        assert found(rtdw) == source.expected(), f"step {step}"
        if step == 4:
            then = rtdw.value("select rtdw_seq()"), source.expected()
    rtdw.shell("rtdw-agg run | rtdw-sweep | rtdw-agg run")
    assert {each["behind"] for each in parse(rtdw.run("agg", "list").stdout)} == {0}
    assert found(rtdw) == source.expected()
    assert found(rtdw, "--as-of", then[0]) == then[1]
