"""What a query's answer depends on, from its text. Where that is unclear, it depends on everything."""

import re

from sqlglot import exp

from rtdw_cli.incremental.core.syntax import Node
from rtdw_cli.serving.cache.definition import Reads
from rtdw_cli.sql.volatility import CHANCES, CLOCKS, DAY, SELF_CONTAINED, WITHOUT_PARENTHESES

_TEXT_AND_REMARKS = re.compile(r"""--[^\n]*|/\*.*?\*/|'[^']*'|("[^"]*")""", re.DOTALL)
_CALL = re.compile(rf"""\w+(?="?\s*\()|\b(?:{"|".join(WITHOUT_PARENTHESES)})\b""")
_SAMPLE = re.compile(r"\b(tablesample|using\s+sample)\b")
_LISTINGS = ("information_schema", "pg_catalog")
_FILE = re.compile(r"/|\.(csv|tsv|json|jsonl|ndjson|parquet|gz|zst|db|duckdb)$")


def reads_of(sql: str, tree: Node | None) -> Reads:
    words = _TEXT_AND_REMARKS.sub(lambda found: found[1] or " ", sql).lower()
    called = set(_CALL.findall(words))
    day, unseen = bool(called & DAY), bool(called & (CLOCKS - DAY | CHANCES) or _SAMPLE.search(words))
    if tree is None:
        return Reads([], True, day, True)
    tables, opaque = set(), False
    for table in tree.find_all(exp.Table):
        schema, name = table.db.lower(), table.name.lower()
        if not isinstance(table.this, exp.Identifier):
            opaque |= table.this.name.lower() not in SELF_CONTAINED
            continue
        tables.add((schema, name))
        opaque |= schema in _LISTINGS
        unseen |= bool(_FILE.search(name))
        if f"{schema}.{name}".lstrip(".").startswith("agg."):  # which of its buckets are open is the clock's
            unseen |= name.endswith("_to_date") or "is_open" in words
    return Reads(sorted(map(list, tables)), opaque or "rtdw_seq" in words, day, unseen or opaque)
