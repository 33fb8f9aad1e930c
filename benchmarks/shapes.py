"""Every command on rows unlike the orders that rtdw was tuned on, as its time a byte over that on the orders.

To add a shape, add it to `SHAPES`; to add a command, add its job to `_warehouse_jobs`. Two variables choose
part of the matrix: `SHAPES=wide,deep COMMANDS=load,sweep make bench ONLY=shapes`.
"""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import orders
from benchmarks.harness import Bench, Job, Timing, duckdb_line, parse
from tests.postgres_server import running_server

_TARGET = 3
_TRANSACTIONS = 50  # unless each row is one
_DEFINED = 10  # tables that have a rule, an aggregate, a standing query, a mart and a cached query each
_ORDER = "* EXCLUDE (id, h)"


class Shape(NamedTuple):
    """About 110 MB of rows. `columns` may read those of the orders, and `h`, a random number."""

    title: str
    count: int = 500_000
    columns: str = f"id, {_ORDER}"  # with a `city` and a `total`
    key: tuple[str, ...] = ("id",)
    tables: int = 1
    commits_each_row: bool = False
    updates: bool = False  # the rows replace a random half of the table's, which are swept

    @property
    def names(self) -> list[str]:
        return [f"t{number}" for number in range(self.tables)]


def _wide() -> str:
    kinds = ("(hash(h, {0}) % 100000)::INT", "'v' || hash(h, {0}) % 1000", "nullif(hash(h, {0}) % 4, 0) / 8")
    return ", ".join(f"{kinds[number % 3].format(number)} AS c{number}" for number in range(297))


def _deep(levels: int) -> str:
    basket = "[{'product': hash(h, n) % 10000, 'quantity': n + 1} FOR n IN range(id % 5)]"
    return f"{{'level': hash(h, {levels}) % 1000, 'in': {_deep(levels - 1)}}}" if levels else basket


_MEGABYTE = "array_to_string([md5((id * 31250 + n)::VARCHAR) FOR n IN range(31250)], '')"
SHAPES = {
    "orders": Shape("orders"),
    "wide": Shape("300 columns", 27_000, f"id, city, total, {_wide()}"),
    "tables": Shape("500 tables", tables=500),
    "large": Shape("1 MB values", 110, f"id, city, total, {_MEGABYTE} AS document"),
    "deep": Shape("JSON 20 deep", 220_000, f"id, city, total, to_json({_deep(20)}) AS detail"),
    "uuid": Shape("UUID keys", 450_000, f"md5(id::VARCHAR)::UUID AS id, {_ORDER}"),
    "composite": Shape(
        "composite keys",
        450_000,
        f"'shop-' || h % 997 AS shop, id // 5 AS id, id % 5 AS line, {_ORDER}",
        ("shop", "id", "line"),
    ),
    "commits": Shape("one row a transaction", 400_000, commits_each_row=True),
    "updates": Shape("scattered updates", updates=True),
}


class Cell(NamedTuple):
    timing: Timing
    size: int  # of the shape's stream, in bytes

    def over(self, usual: "Cell") -> float:
        return (self.timing.seconds / self.size) / (usual.timing.seconds / usual.size)


def bench_matrix(bench: Bench) -> None:
    matrix: dict[str, dict[str, Cell]] = {}
    for name in filter(lambda name: name == "orders" or _is_chosen("SHAPES", name), SHAPES):
        shape = SHAPES[name]._replace(count=bench.scaled(SHAPES[name].count))
        size = _prepare(bench, shape)
        for job in _jobs(bench, shape):
            (timing,) = bench.measure(job, runs=1)
            print(f"{job.name} on {shape.title}: {timing}", file=sys.stderr)
            matrix.setdefault(job.name, {})[shape.title] = Cell(timing, size)
        bench.shell("rm -rf ./*")
    print(f"\n## shapes: time a byte over that on the orders, and peak MB\n\n{_markdown(matrix)}")
    for command, cells in matrix.items():
        title = max(cells, key=lambda title: cells[title].over(cells["orders"]))
        ratio = cells[title].over(cells["orders"])
        figure = f"{ratio:.1f}x: {cells[title].timing}"
        bench.report(f"{command}, at worst: {title}", figure, f"at most {_TARGET}x", ratio <= _TARGET)


def _markdown(matrix: dict[str, dict[str, Cell]]) -> str:
    titles = list(next(iter(matrix.values())))
    lines = [["command", *titles], ["---"] * (len(titles) + 1)]
    for command, cells in matrix.items():
        usual, *others = cells.values()
        ratios = (f"{cell.over(usual):.1f}x, {cell.timing.megabytes:,.0f}" for cell in others)
        lines.append([command, f"{usual.timing.seconds:.2f} s, {usual.timing.megabytes:,.0f}", *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _is_chosen(variable: str, name: str) -> bool:
    return name in (os.environ.get(variable) or name).split(",")


def _jobs(bench: Bench, shape: Shape) -> Iterator[Job]:
    yield from (job for job in _warehouse_jobs(bench, shape) if _is_chosen("COMMANDS", job.name))
    for name, capture in {"postgres": _postgres, "sqlite": _sqlite}.items():
        if _is_chosen("COMMANDS", name):
            yield from capture(bench, shape)


def _warehouse_jobs(bench: Bench, shape: Shape) -> list[Job]:
    """Each starts from a copy of the warehouse: `old`, before the stream; `loaded`; or `swept`."""
    defined, after = shape.names[:_DEFINED], bench.shell("cat old.seq").strip()
    everything = " UNION ALL ".join(f"FROM {table}" for table in shape.names)
    (bench.folder / "query.sql").write_text(f"SELECT max(COLUMNS(*)) FROM ({everything})")
    grouped = "SELECT city, count(*) AS n, sum(total) AS sales FROM {} GROUP BY city"
    derived = "SELECT *, total * 1.25 AS gross FROM {} WHERE total > 100"
    for file, sql in (("grouped.sql", grouped), ("derived.sql", derived)):
        (bench.folder / file).write_text(
            "".join(f"-- name: {each}\n{sql.format(each)};\n" for each in defined)
        )
    (bench.folder / "all.toml").write_text(
        f'[all]\ntables = {json.dumps(shape.names)}\nfrom = "start"\nfile = "/dev/null"\n'
    )
    cached = "; ".join(f"rtdw-cache add {each} '{grouped.format(each)}'" for each in defined)

    def job(name: str, line: str, start: str = "loaded", before: str = "") -> Job:
        return Job(name, line, f"rm -rf warehouse out; cp -a {start} warehouse; {before}")

    return [
        job("load", "rtdw-load stream.ndjson", "old"),
        job("sweep", "rtdw-sweep"),
        job("query", "rtdw-query - < query.sql > /dev/null"),
        job("tail", f"rtdw-tail --from {int(after) + 1} > /dev/null"),
        job("transform", "rtdw-transform -q derived.sql < stream.ndjson > /dev/null"),
        job("order", "rtdw-order stream.ndjson > /dev/null"),
        job("stage", f"rtdw-stage out --from {int(after) + 1}"),
        job("net", f"rtdw-stage out --from {int(after) + 1} --mode net"),
        job("agg", "rtdw-agg add -q grouped.sql && rtdw-agg run"),
        job("watch", "rtdw-watch --stdin -q grouped.sql < stream.ndjson > /dev/null"),
        job("status", "rtdw-status > /dev/null"),
        job("mart", "rtdw-mart add -q derived.sql && rtdw-mart run", "swept"),
        job("cache", "rtdw-cache run", "swept", cached),
        job("dispatch", "rtdw-dispatch all.toml"),
        job("publish", "rtdw-sweep --publish out", "swept"),
        job("backup", "rtdw-admin backup out", "swept"),
    ]


def _select(shape: Shape, is_old: bool = False) -> str:
    """The rows, each with its `_place` in the stream and its table's `_number`."""
    count = shape.count * (2 if shape.updates else 1)
    rows = f"(SELECT *, hash(id, {is_old}) AS h FROM ({orders.select(count, version=int(is_old))}))"
    place = f"id * 104729 % {count}" if shape.updates and not is_old else "id"
    numbered = f"SELECT {place} AS _place, (h % {shape.tables})::INT AS _number, {shape.columns} FROM {rows}"
    if shape.updates and not is_old:
        return f"FROM ({numbered}) WHERE _place < {shape.count} ORDER BY _place"
    return numbered


def _rows_a_transaction(shape: Shape) -> int:
    return 1 if shape.commits_each_row else -(-shape.count // _TRANSACTIONS)


def _prepare(bench: Bench, shape: Shape) -> int:
    """Write rows.parquet, the same as stream.ndjson, and the three warehouses. Gives the stream's size."""
    bench.shell(orders.copy_line(_select(shape), "rows.parquet", "parquet"))
    opening = [{"_op": "open", "_source": "shop", "_after": None}]
    opening += [{"_op": "schema", "_table": table, "key": shape.key} for table in shape.names]
    (bench.folder / "stream.ndjson").write_text("".join(f"{json.dumps(line)}\n" for line in opening))
    size, op = _rows_a_transaction(shape), "update" if shape.updates else "insert"
    lines = f"""
        SELECT to_json(struct_pack(
            _table := 't' || _number, _op := '{op}', _tx := _place // {size},
            *COLUMNS('^[a-z]')
        ))::VARCHAR || if((_place + 1) % {size} = 0 OR _place + 1 = {shape.count}, chr(10) || to_json({{
            _op: 'commit', _source: 'shop', _pos: _place::VARCHAR,
            _ts: strftime(TIMESTAMP '2099-01-01' + to_milliseconds(_place), '%Y-%m-%dT%H:%M:%S.%gZ')
        }}), '') FROM 'rows.parquet'
    """
    bench.shell(f"{orders.copy_line(lines, format_='csv, HEADER false, QUOTE $$$$')} | cat >> stream.ndjson")
    bench.shell("rtdw-load -w old < /dev/null")
    if shape.updates:
        bench.shell(orders.copy_line(_select(shape, is_old=True), "old.parquet", "parquet"))
        old = orders.copy_line("SELECT COLUMNS('^[a-z]') FROM 'old.parquet'")
        bench.shell(f"{old} | rtdw-load -w old --table t0 --key id; rtdw-sweep -w old")
    bench.shell("rtdw-query -w old 'SELECT rtdw_seq() AS seq' | jq .seq > old.seq")
    bench.shell(
        "cp -a old loaded; rtdw-load -w loaded stream.ndjson; cp -a loaded swept; rtdw-sweep -w swept"
    )
    _check(bench, shape, "swept")
    return (bench.folder / "stream.ndjson").stat().st_size


def _check(bench: Bench, shape: Shape, warehouse: str) -> None:
    totals = " UNION ALL ".join(f"SELECT total FROM {table}" for table in shape.names[:_DEFINED])
    stored = "FROM 'rows.parquet'"
    if shape.updates:
        stored += " UNION ALL FROM 'old.parquet' ANTI JOIN 'rows.parquet' USING (id)"
    summary = "SELECT count(*) AS n, sum(round(total * 100))::BIGINT AS cents FROM ({})"
    found = bench.shell(f"rtdw-query -w {warehouse} {shlex.quote(summary.format(totals))}")
    expected = bench.shell(duckdb_line(summary.format(f"FROM ({stored}) WHERE _number < {_DEFINED}")))
    assert parse(found) == parse(expected)


class _Script(NamedTuple):
    """SQL that PostgreSQL and SQLite both take. The rows wait in `staged`, which is not captured."""

    shape: Shape
    columns: dict[str, str]

    @classmethod
    def of(cls, bench: Bench, shape: Shape) -> "_Script":
        described = parse(
            bench.shell(duckdb_line("FROM (DESCRIBE SELECT COLUMNS('^[a-z]') FROM 'rows.parquet')"))
        )
        spelled = {"DOUBLE": "DOUBLE PRECISION", "VARCHAR": "TEXT"}
        types = {
            each["column_name"]: spelled.get(each["column_type"], each["column_type"]) for each in described
        }
        return cls(shape, types)

    def tables(self) -> str:
        key = ", ".join(self.shape.key)
        return "".join(
            f"CREATE TABLE {name} ({self.fields}, PRIMARY KEY ({key}));" for name in self.shape.names
        )

    def staging(self, kind: str) -> str:
        return f"""CREATE {kind} TABLE staged (_place BIGINT, _number BIGINT, {self.fields});
            CREATE INDEX in_order ON staged (_number, _place);"""

    @property
    def fields(self) -> str:
        return ", ".join(map(" ".join, self.columns.items()))

    def upsert(self, low: object, rows: int) -> str:
        listed = ", ".join(self.columns)
        changed = ", ".join(
            f"{name} = excluded.{name}" for name in self.columns if name not in self.shape.key
        )
        return "".join(
            f"""INSERT INTO {table} SELECT {listed} FROM staged
                WHERE _number = {number} AND _place >= {low} AND _place < {low} + {rows} ORDER BY _place
                ON CONFLICT ({", ".join(self.shape.key)}) DO UPDATE SET {changed};"""
            for number, table in enumerate(self.shape.names)
        )


def _csv(file: str) -> str:
    return orders.copy_line(f"FROM '{file}'", format_="csv, HEADER false")


def _captured(
    bench: Bench, name: str, shape: Shape, capture: str, write: Callable[[str], None]
) -> Iterator[Job]:
    """`write` puts a file's rows in the database."""
    if shape.updates:
        write("old.parquet")
    bench.shell(f"rm -rf warehouse; {capture} | rtdw-load; rtdw-sweep")
    write("rows.parquet")
    yield Job(name, f"{capture} | rtdw-load")
    _check(bench, shape, "warehouse")


def _postgres(bench: Bench, shape: Shape) -> Iterator[Job]:
    script = _Script.of(bench, shape)
    with running_server(max_wal_size="8GB", shared_buffers="512MB", synchronous_commit="off") as server:
        db = server.database()
        db.execute(script.tables(), script.staging("UNLOGGED"))

        def write(file: str) -> None:
            copy = db.line("psql", "-Xc", "TRUNCATE staged; COPY staged FROM STDIN (FORMAT csv)")
            bench.shell(f"{_csv(file)} | {copy}")
            last, rows = db.value("SELECT max(_place) FROM staged"), _rows_a_transaction(shape)
            loop = f"FOR low IN 0..{last} BY {rows} LOOP {script.upsert('low', rows)} COMMIT; END LOOP;"
            db.execute("SET enable_seqscan = off", f"DO $$ BEGIN {loop} END $$", "CHECKPOINT")

        yield from _captured(bench, "postgres", shape, f"rtdw-capture {shlex.quote(db.socket_url)}", write)


def _sqlite(bench: Bench, shape: Shape) -> Iterator[Job]:
    """Its triggers can't tell where a transaction ends, so their number makes no difference."""
    script = _Script.of(bench, shape)

    def run(*statements: str) -> None:
        (bench.folder / "script.sql").write_text("\n".join(statements))
        bench.shell("sqlite3 -bail shop.db < script.sql")

    def write(file: str) -> None:
        bench.shell(f"{_csv(file)} > staged.csv")
        rows = -(-shape.count // _TRANSACTIONS)
        upserts = (script.upsert(low, rows) for low in range(0, 2 * shape.count, rows))
        # The shell imports CSV as text, with '' for null.
        typed = ", ".join(
            f"{name} = ({name} = 'true')" if type_ == "BOOLEAN" else f"{name} = nullif({name}, '')"
            for name, type_ in script.columns.items()
        )
        staged = (script.staging("TEMP"), ".import --csv staged.csv staged", f"UPDATE staged SET {typed};")
        run(*staged, "BEGIN;", *upserts, "COMMIT;")

    run("PRAGMA journal_mode = WAL; BEGIN;", script.tables(), "COMMIT;")
    capture = f"rtdw-capture sqlite://{shlex.quote(str(bench.folder))}/shop.db --install-triggers"
    yield from _captured(bench, "sqlite", shape, capture, write)
