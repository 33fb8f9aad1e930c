"""Damaged layouts, subscriptions, templates and .sql files, read in process: a result or a clear error."""

import json
import tomllib
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from rtdw_cli.errors import Failure
from rtdw_cli.flow.transform.rules import parse_rules
from rtdw_cli.incremental.aggregates import definition_file as aggregates
from rtdw_cli.incremental.watch.queries import Queries
from rtdw_cli.serving.dispatch.subscriptions import read_subscriptions
from rtdw_cli.serving.marts import definition_file as marts
from rtdw_cli.serving.stage.extracts import Extract
from rtdw_cli.serving.stage.flat_file import FlatFile, Label
from rtdw_cli.serving.stage.layout import read_layout
from rtdw_cli.serving.stage.settings import choose_settings
from rtdw_cli.sources.templates import read_templates
from rtdw_cli.sql.connection import connect
from rtdw_cli.sql.files import read_sql
from tests.fuzzing import damaged, reshaped, rounds, showing

LAYOUT = """
encoding = "cp037"
line_end = "none"
[tables.t]
header = [{ text = "H" }, { value = "created", width = 8, format = "%Y%m%d" }]
fields = [
    { column = "id", width = 4, pad = "0", align = "right" },
    { column = "city", width = 6, null = "-" },
    { column = "total", width = 8, decimals = 2, sign = "overpunch" },
    { column = "paid", width = 1, true = "Y", false = "N" },
    { column = "day", width = 8, format = "%Y%m%d" },
]
trailer = [{ value = "rows", width = 3 }, { sum = "total", width = 9 }]
"""
# These are only read. Nothing is run, and nothing is sent.
SUBSCRIPTIONS = """
[hook]
tables = ["t"]
where = "id > 1"
on = ["enter"]
webhook = "http://127.0.0.1:9/hook"
headers = { Accept = "text/plain" }
timeout = "30s"
backoff = "1s"
batch = 5
[late]
command = ["cat"]
where = "paid"
after = "10m"
attempts = 3
[audit]
from = "start"
file = "audit.ndjson"
"""
TEMPLATES = """
[paid]
table = "t"
on = ["insert", "update"]
when = "new.paid"
context = "select new.id"
"""
AGGREGATES = (
    "-- name: a\n-- time: day\n-- grain: 1h,1d\n-- tz: UTC\nselect city, count(*) from t group by 1;\n"
)
MARTS = """-- name: m\n-- sort: id\n-- to: sqlite:///m.db\nselect id from t;
-- name: d\n-- model: dimension\n-- with: track=city\nt\n"""
QUERIES = """-- name: a\nselect * replace (md5(city) as city) from t where city <> 'Å;' /* x */;
create view "b" as select id, $$;$$ as x from t join c using (city);\n"""
WORDS = [
    *b"""' " ; -- /* */ $$ [ ] { } = , : . ( ) 0 name: \\ \\u0000 %""".split(),
    b"\n",
    b"\r",
    "é".encode(),
]
VALUES = [
    *(True, 0, 1, -1, 37, 2**20, 2**63, 1.5, 1e300, [], {}, [1], [[]], [{}], [""], {"a": 1}),
    *("", " ", "'", '"', "\\", "\0", "\n", "é", "€", "%", "%Q", "{", "0s", "9999999999d", "://", "http://["),
    *("id", "city", "total", "paid", "day", "rows", "cycle", "sum", "text", "format", "decimals", "left"),
    *("utf-8", "utf-16", "idna", "hex", "undefined", "nel", "trailing", "none"),
]


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(it)}" for key, it in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def damaged_toml(rng, text):
    value = reshaped(rng, tomllib.loads(text), VALUES)
    if rng.random() < 0.3 or not isinstance(value, dict):
        return damaged(rng, text.encode(), WORDS)
    return "".join(f"{json.dumps(key)} = {as_toml(it)}\n" for key, it in value.items()).encode()


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    with connect(tmp_path_factory.mktemp("spill")) as opened:
        yield opened


def staged(connection, file):
    settings = choose_settings(None, None, (), None, "query", read_layout(file), "UTC", False)
    rows = "(SELECT 7 v0, 'Bodø' v1, -19.90 v2, true v3, DATE '2027-01-02' v4)"
    headings = ["id", "city", "total", "paid", "day"]
    extract = Extract(rows, headings)
    target = file.with_name("staged")
    target.unlink(missing_ok=True)
    FlatFile(connection, settings, extract, Label("t", 1, datetime(2027, 1, 2, tzinfo=UTC), 1, 1)).write(
        target
    )
    return target.read_bytes()


READERS = {
    "layout": (LAYOUT, staged),
    "subscriptions": (SUBSCRIPTIONS, lambda _, file: [each.selection for each in read_subscriptions(file)]),
    "templates": (TEMPLATES, lambda _, file: read_templates(file)),
    "aggregates": (AGGREGATES, lambda _, file: aggregates.read_definitions(file)),
    "marts": (MARTS, lambda _, file: [each.definition for each in marts.read_requests(file)]),
    "queries": (QUERIES, lambda _, file: Queries(None, None, file).read()),
    "rules": (QUERIES, lambda connection, file: parse_rules(connection, [("f", read_sql(file))])),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_damaged_file_is_read_or_clearly_refused(connection, tmp_path, kind):
    text, read = READERS[kind]
    file, tried, taken = tmp_path / "f", 0, 0
    for rng in rounds(60):
        data = damaged(rng, text.encode(), WORDS) if text.startswith("--") else damaged_toml(rng, text)
        file.write_bytes(data)
        tried += 1
        with showing(data), suppress(Failure):
            read(connection, file)
            taken += 1
    assert 0 < taken < tried


@pytest.mark.parametrize("kind", READERS)
def test_a_file_as_windows_saves_it_reads_the_same_or_is_named_as_not_utf8(connection, tmp_path, kind):
    text, read = READERS[kind]

    def result(data):
        (tmp_path / "f").write_bytes(data)
        return read(connection, tmp_path / "f")

    assert result(text.replace("\n", "\r\n").encode("utf-8-sig")) == result(text.encode())
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        with pytest.raises(Failure, match="not UTF-8"):
            result(text.replace("Å", "A").encode(encoding))
    if not text.startswith("--"):
        for value in ("[" * 5000, "9" * 5000):
            with pytest.raises(Failure, match=r"nested too deeply|not TOML"):
                result(f"a = {value}".encode())
