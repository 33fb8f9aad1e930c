"""Rules from users' SQL. Whatever can't be done row by row is refused here, before any input is read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rtdw_cli.errors import UsageError
from rtdw_cli.flow.transform import syntax
from rtdw_cli.flow.transform.syntax import Node
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.pieces import joined, split
from rtdw_cli.stream.shape import RESERVED

STDIN = "stdin"  # the table of rows that name none

_TARGET = r'(?P<name>"(?:[^"]|"")+"|[\w.]+)'
_NAMING_HEAD = re.compile(
    rf"(?:(?P<create>create)\s+(?:or\s+replace\s+)?(?:view|table)|insert\s+into)\s+{_TARGET}(?(create)\s+as\b)",
    re.IGNORECASE,
)
_CLAUSES = {
    "group_expressions": "GROUP BY",
    "having": "HAVING",
    "qualify": "QUALIFY",
    "sample": "a sample",
}
_MODIFIERS = {"DISTINCT_MODIFIER": "DISTINCT", "ORDER_MODIFIER": "ORDER BY"}
_HASHES = ("mask", "md5", "sha1", "sha256", "hash")
_WHOLE_TABLES = "Load the rows first; then use rtdw-query, or rtdw-agg to keep an aggregate up to date."


@dataclass(frozen=True)
class Rule:
    place: str  # for messages
    sql: str  # the SELECT as written, which also runs on a whole table
    select: Node
    table: str
    new_name: str | None
    lookups: frozenset[str]  # the other tables that it reads

    @property
    def output(self) -> str:
        return self.new_name or self.table

    @property
    def may_hide(self) -> bool:
        """Whether some column, known or not, might not come out as it went in."""
        first, _ = syntax.chain(self.select["from_table"])
        own = ("", (first["alias"] or first["table_name"]).lower())
        return not any(
            item["class"] == "STAR"
            and item["relation_name"].lower() in own
            and not any(map(item.get, ("expr", "exclude_list", "qualified_exclude_list", "replace_list")))
            for item in self.select["select_list"]
        )

    @cached_property
    def named_columns(self) -> set[str]:
        """In lower case. Some may be of its lookups."""
        return _columns_in([self.select["select_list"], self.select["where_clause"]]) | self.secret_columns

    @cached_property
    def secret_columns(self) -> set[str]:
        """Those that it masks, replaces or excludes by name, in lower case."""
        found = set()
        for node in syntax.walk(self.select["select_list"]):
            if node.get("function_name", "").lower() in _HASHES:
                found |= _columns_in(node)
            found |= {name.lower() for name in node.get("exclude_list", ())}
            found |= {entry["column"].lower() for entry in node.get("qualified_exclude_list", ())}
            found |= {entry["key"].lower() for entry in node.get("replace_list", ())}
        return found

    def refusal(self, reason: str, remedy: str | None = None) -> UsageError:
        return UsageError(f"{self.place}: {reason}", remedy)


def _columns_in(tree: object) -> set[str]:
    return {node["column_names"][-1].lower() for node in syntax.walk(tree) if node.get("column_names")}


def parse_rules(connection: Connection, texts: list[tuple[str | None, str]]) -> list[Rule]:
    """The rules of some texts, each given with the name of its file, if it has one."""
    rules: dict[str, Rule] = {}
    for file, text in texts:
        pieces = [piece for piece in split(text, file or "SQL") if piece.code]
        for number, piece in enumerate(pieces, 1):
            place = f"{file}:{piece.code[0].line}" if file else f"rule {number}"
            try:
                rule = _rule(connection, place, piece.name, joined(piece.code))
            except UsageError as error:
                raise UsageError(f"{place}: {error}", error.remedy) from None
            if (earlier := rules.setdefault(rule.output.lower(), rule)) is not rule:
                raise rule.refusal(
                    f"{earlier.place} already writes the table {rule.output}.",
                    "Give each rule its own table, with a line before it: -- name: NEW_NAME",
                )
    if not rules:
        raise UsageError("there is no rule to apply.", "Give a SELECT, or a file of them: -q FILE")
    return list(rules.values())


def _rule(connection: Connection, place: str, new_name: str | None, sql: str) -> Rule:
    if head := _NAMING_HEAD.match(sql):
        name, sql = head["name"], sql[head.end() :]
        new_name = name[1:-1].replace('""', '"') if name.startswith('"') else name
    select = syntax.parse(connection, sql)
    if select["type"] != "SELECT_NODE":
        raise UsageError("a rule is one SELECT, with no UNION.", "To split a table, write several rules.")
    first, joins = syntax.chain(select["from_table"])
    defined = {
        entry["key"].lower()
        for node in syntax.walk(select)
        for entry in node.get("cte_map", {}).get("map", ())
    }
    if first["type"] != "BASE_TABLE" or syntax.table_name(first).lower() in defined:
        raise UsageError(
            "FROM must begin with a table of the stream, or with stdin for rows that name none.",
            "In place of a subquery, use an earlier column's alias, or a second rtdw-transform in the pipe.",
        )
    table = syntax.table_name(first)
    others = {
        syntax.table_name(node).lower(): syntax.table_name(node)
        for node in syntax.walk(select)
        if node.get("type") == "BASE_TABLE" and node is not first
    }
    if table.lower() in others:
        raise UsageError(
            f"reading {table} twice needs other rows, but a rule sees one at a time.", _WHOLE_TABLES
        )
    if obstacle := next(_needs_other_rows(connection, select, first, joins), None):
        raise UsageError(f"{obstacle} needs other rows, but a rule sees one at a time.", _WHOLE_TABLES)
    for node in syntax.walk(select):
        if node.get("class") == "POSITIONAL_REFERENCE":
            raise UsageError("a row's columns have no fixed order, so #N can't be used.", "Name the column.")
        if reserved := RESERVED.intersection(node.get("column_names", ())):
            raise UsageError(
                f"{min(reserved)} is part of the change, not a column; it is passed on as it is."
            )
    lookups = frozenset(name for lowered, name in others.items() if lowered not in defined)
    return Rule(place, sql.strip(), select, table, new_name, lookups)


def _needs_other_rows(connection: Connection, select: Node, first: Node, joins: list[Node]) -> Iterator[str]:
    expressions = [select["select_list"], select["where_clause"]]
    if any(node.get("class") == "WINDOW" for node in syntax.walk(expressions, subqueries=False)):
        yield "a window function"
    if called := {name for name in syntax.functions(expressions, subqueries=False) if name.isidentifier()}:
        listed = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
        for name in sorted(called.intersection(name for (name,) in connection.execute(listed).fetchall())):
            yield f"the aggregate {name.removesuffix('_star')}()"
    yield from (words for clause, words in _CLAUSES.items() if select.get(clause) or first.get(clause))
    if select["aggregate_handling"] != "STANDARD_HANDLING" or select["group_sets"]:
        yield "GROUP BY"
    yield from (_MODIFIERS.get(modifier["type"], "LIMIT") for modifier in select["modifiers"])
    for join in joins:
        if join["ref_type"] == "POSITIONAL":
            yield "a POSITIONAL join"
        if join["join_type"] not in ("INNER", "LEFT", "SEMI", "ANTI"):
            yield f"a {join['join_type']} join"
