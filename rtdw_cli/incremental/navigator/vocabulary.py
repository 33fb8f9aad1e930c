"""Ruling an aggregate out by a query's words alone. Every query runs this, so it imports nothing new."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.catalog import Catalog

if TYPE_CHECKING:
    from rtdw_cli.incremental.aggregates.definition import Aggregate

_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | '[^']*' | "((?:[^"]|"")*)" | (\w+|[():])""", re.VERBOSE | re.DOTALL
)
_SUMMARY = re.compile(
    r"count(_star|_?if)?|sum|avg|mean|min|max|median|mad|(quantile|percentile|stddev|var|bool|bit)(_\w+|iance)?"
)
_FEW_CHANGES = 250_000  # in all the tables of a query, ever
# These may be a column's name in one place and the language's in another.
_KEYWORDS = (
    *("by", "desc", "end", "filter", "first", "from", "group", "last", "left", "limit", "on", "order", "to"),
    *("date", "day", "hour", "month", "time", "timestamp", "week", "year", "zone"),
)


class Shortlist(NamedTuple):
    is_named: bool  # the query may read agg.NAME itself
    candidates: list[str]
    reasons: dict[str, str]  # why others over the same tables can't serve
    is_small: bool = False  # the detail would answer before the navigator had begun


def vocabulary_of(aggregate: "Aggregate") -> dict[str, Any]:
    """To be stored with it."""
    plan = aggregate.plan
    read = {name for source in plan.sources for name in source.columns}

    def columns_in(*texts: str) -> list[str]:
        return sorted({name.lower() for name in read if any(identifier(name) in text for text in texts)})

    return {
        "levels": [level.name.lower() for level in aggregate.levels],
        "tables": [label.split(".")[-1] for label in plan.tables],
        "filtered": columns_in(*plan.conditions),
        "grouped": columns_in(*(key.sql for key in plan.keys)),
        "calls": [[part.function, name] for part in plan.parts for name in columns_in(part.sql)],
        "read": sorted(name.lower() for name in read),
    }


def shortlist(catalog: Catalog, sql: str) -> Shortlist:
    vocabularies = {name: entry["vocabulary"] for name, entry in catalog.entries("agg").items()}
    if not vocabularies:
        return Shortlist(False, [], {})
    tokens = [
        quoted.replace('""', '"') or word for quoted, word in _TOKEN.findall(sql.lower()) if quoted or word
    ]
    words = {piece for token in tokens for piece in (token, *token.split("."))}
    text = sql.lower()
    is_named = bool(re.search(r"\bagg\b", text)) and any(
        level in text for each in vocabularies.values() for level in each["levels"]
    )
    if not words & {"group", "distinct"} and not any(map(_SUMMARY.fullmatch, words)):
        return Shortlist(is_named, [], {})
    tables = [
        table
        for name, label in catalog.labels().items()
        if label.lower().split(".")[-1] in words and (table := catalog.table(name))
    ]
    columns = {
        table.label.lower().split(".")[-1]: {column.label.lower() for column in table.live_columns}
        for table in tables
    }
    verdicts = {
        name: _objection(vocabulary, tokens, columns)
        for name, vocabulary in vocabularies.items()
        if words.issuperset(vocabulary["tables"])
    }
    return Shortlist(
        is_named,
        [name for name, reason in verdicts.items() if reason is None],
        {name: reason for name, reason in verdicts.items() if reason},
        is_small=sum(table.changes for table in tables) < _FEW_CHANGES,
    )


def _objection(vocabulary: dict[str, Any], tokens: list[str], columns: dict[str, set[str]]) -> str | None:
    if missing := set(vocabulary["filtered"]).difference(tokens):
        return f"it has a condition on {min(missing)}, and the query has none"
    ours = {name for table in vocabulary["tables"] for name in columns.get(table, ())}
    others = {name for table, names in columns.items() if table not in vocabulary["tables"] for name in names}
    neighbours = list(zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False))
    aliases = {word for before, word, after in neighbours if before == "as" or after == ":"}
    used = {
        word for before, word, after in neighbours if after != "(" and (before == "(" or word not in aliases)
    }
    if lacking := (used & ours).difference(others, vocabulary["read"], _KEYWORDS, columns):
        return f"it does not read {min(lacking)}"
    measured = ours.difference(others, vocabulary["grouped"])
    for function, opening, name, closing in zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False):
        if (opening, closing) == ("(", ")") and name in measured - aliases and _SUMMARY.fullmatch(function):
            needed = "sum" if function in ("avg", "mean") else function
            if [needed, name] not in vocabulary["calls"] and [function, name] not in vocabulary["calls"]:
                return f"it has no {function}({name})"
    return None
