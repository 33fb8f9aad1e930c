"""The `$name` parameters in a query's text, found by DuckDB's own tokenizer."""

import re
from collections.abc import Mapping

import duckdb

from rtdw_cli.sql.quoting import literal

_PARAMETER = re.compile(rb"\$(\w+)(?![\w$])")


def substituted(sql: str, values: Mapping[str, str]) -> str:
    """The SQL with an expression in each parameter's place."""
    text = sql.encode()
    for start, kind in reversed(duckdb.tokenize(sql)):
        found = _PARAMETER.match(text, start)
        if found and kind != duckdb.token_type.string_const:
            text = text[:start] + f"({values[found[1].decode().lower()]})".encode() + text[found.end() :]
    return text.decode()


def constants(key: Mapping[str, str | None], types: Mapping[str, str]) -> dict[str, str]:
    """Values as quoted and typed constants, which the navigator and the scans can make use of."""
    return {
        name: f"CAST({'NULL' if text is None else literal(text)} AS {types[name]})"
        for name, text in key.items()
    }


def with_nulls(sql: str, types: Mapping[str, str]) -> str:
    return substituted(sql, constants(dict.fromkeys(types), types))
