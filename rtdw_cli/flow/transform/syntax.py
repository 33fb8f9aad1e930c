"""SQL as DuckDB's own syntax tree, so that a rule means here just what it means in a query."""

import json
from collections.abc import Iterator
from typing import Any

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal

Node = dict[str, Any]


def parse(connection: Connection, sql: str) -> Node:
    [(text,)] = connection.execute(f"SELECT json_serialize_sql({literal(sql)})").fetchall()
    tree = json.loads(text)
    if tree["error"]:
        is_syntax = tree["error_type"] == "parser"
        raise UsageError(f"{tree['error_message']}." if is_syntax else "a rule must be a SELECT.")
    if not tree["statements"]:
        raise UsageError("a rule must be a SELECT.")
    node: Node = tree["statements"][0]["node"]
    return node


def spell(connection: Connection, select: Node) -> str:
    tree = json.dumps({"error": False, "statements": [{"node": select}]})
    [(sql,)] = connection.execute(f"SELECT json_deserialize_sql({literal(tree)})").fetchall()
    return str(sql)


def parse_expression(connection: Connection, sql: str) -> Node:
    expression: Node = parse(connection, f"SELECT {sql}")["select_list"][0]
    return expression


def spell_expression(connection: Connection, expression: Node) -> str:
    select = {
        "type": "SELECT_NODE",
        "cte_map": {},
        "select_list": [expression | {"alias": ""}],
        "from_table": {"type": "EMPTY"},
        "aggregate_handling": "STANDARD_HANDLING",
    }
    return spell(connection, select).removeprefix("SELECT ")


def column(*path: str) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": list(path)}


def walk(tree: Any, subqueries: bool = True) -> Iterator[Node]:
    """Every node, parents first."""
    if isinstance(tree, list):
        for item in tree:
            yield from walk(item, subqueries)
    elif isinstance(tree, dict):
        yield tree
        for field, child in tree.items():
            if subqueries or field != "subquery":
                yield from walk(child, subqueries)


def substitute(tree: Any, old: Node, new: Node) -> Any:
    if tree is old:
        return new
    if isinstance(tree, list):
        return [substitute(item, old, new) for item in tree]
    if isinstance(tree, dict):
        return {field: substitute(child, old, new) for field, child in tree.items()}
    return tree


def functions(tree: Any, subqueries: bool = True) -> set[str]:
    return {node["function_name"].lower() for node in walk(tree, subqueries) if "function_name" in node}


def terms(condition: Node | None) -> list[Node]:
    """The parts of a condition between its ANDs and ORs."""
    if condition and condition["class"] == "CONJUNCTION":
        return [part for child in condition["children"] for part in terms(child)]
    return [condition] if condition else []


def table_name(table: Node) -> str:
    """With its dots, as in agg.daily."""
    return ".".join(table["qualified_name"]["path"])


def chain(from_table: Node) -> tuple[Node, list[Node]]:
    """The first table of a FROM clause, and the joins to it in order."""
    if from_table["type"] != "JOIN":
        return from_table, []
    first, joins = chain(from_table["left"])
    return first, [*joins, from_table]
