"""Users' SQL, which may read anything but write only temporary tables."""

import re
from collections.abc import Iterator

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.connection import Connection

_ANSWERING = {"SELECT", "EXPLAIN", "MULTI"}  # a PIVOT is the last
_ALLOWED = {
    *_ANSWERING,
    "CREATE",
    "INSERT",
    "UPDATE",
    "DELETE",
    "MERGE_INTO",
    "DROP",
    "ALTER",
    "SET",
    "TRANSACTION",
}
_READ_ONLY = "Use CREATE TEMP TABLE for working tables, --format with > for files, and rtdw-load for changes."
_WORD = re.compile(rb"\w+|.", re.DOTALL)


def parse(connection: Connection, sql: str) -> list[duckdb.Statement]:
    """The statements of a text, all checked before any is run."""
    statements = connection.extract_statements(sql)
    refused = [each.type.name for each in statements if each.type.name not in _ALLOWED]
    if refused or (refused := _nested_writes(sql)):
        raise UsageError(
            f"a query can't change the warehouse or write files, so {refused[0]} is refused.", _READ_ONLY
        )
    return [_without_tail(connection, statement) for statement in statements]


def answers(statement: duckdb.Statement) -> bool:
    creates = re.match(r"(?is)(\s|--[^\n]*|/\*.*?\*/)*create\b", statement.query)
    return statement.type.name in _ANSWERING and not creates


def run(connection: Connection, statements: list[duckdb.Statement]) -> Iterator[duckdb.DuckDBPyRelation]:
    """Each result in turn; use one up before asking for the next."""
    connection.execute("SET lock_configuration = true; BEGIN TRANSACTION READ ONLY")
    for statement in statements:
        if answers(statement):
            yield connection.sql(statement)
        elif statement.type.name != "TRANSACTION":  # the whole call is one already
            try:
                connection.execute(statement)
            except duckdb.Error as error:
                if re.search("read-only mode|base table|not an? table", str(error)):
                    raise UsageError("a query can't change the warehouse.", _READ_ONLY) from None
                raise


def _without_tail(connection: Connection, statement: duckdb.Statement) -> duckdb.Statement:
    """A relation puts its statement in parentheses, which a semicolon and a comment would break."""
    text = statement.query.encode()
    ends = [at for at, _ in duckdb.tokenize(statement.query) if text.startswith(b";", at)]
    if not ends or not answers(statement) or not text[ends[-1] :].strip(b"; \t\r\n"):
        return statement
    first = next(at for at in ends if connection.extract_statements(text[:at].decode()))
    return connection.extract_statements(text[:first].decode())[-1]


def _nested_writes(sql: str) -> list[str]:
    """Statements that write files, inside EXPLAIN ANALYZE or a WITH clause."""
    if not re.search("copy|export|attach|install|load|prepare", sql, re.IGNORECASE):
        return []
    text = sql.encode()
    words = [
        match[0].upper().decode(errors="replace")
        for at, _ in duckdb.tokenize(sql)
        if (match := _WORD.match(text, at))
    ]
    found, explaining = [], False
    for before, word, after in zip([";", *words], words, [*words[1:], ";"], strict=False):
        begins_statement = (
            before in "(;" and word == "COPY" and "TO" in words and after not in ",)+-*/=<>!|.:"
        )
        if begins_statement or (
            explaining and word in ("COPY", "EXPORT", "ATTACH", "INSTALL", "LOAD", "PREPARE")
        ):
            found.append(word)
        explaining = word == "EXPLAIN" or (explaining and word not in ("SELECT", "FROM", ";"))
    return found
