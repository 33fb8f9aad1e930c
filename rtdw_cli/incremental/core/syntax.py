"""SQL to a tree and back, with every function call left just as it was written."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from sqlglot import ErrorLevel, exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import SqlglotError
from sqlglot.parsers.duckdb import DuckDBParser

from rtdw_cli.incremental.core.plan import Unmaintainable

Node = exp.Expr

_DIALECT = DuckDB()
_WITH_OWN_SYNTAX = ("CAST", "TRY_CAST", "EXTRACT", "TRIM", "SUBSTRING", "POSITION", "OVERLAY")

logging.getLogger("sqlglot").disabled = True


class _Parser(DuckDBParser):
    """sqlglot's own translates functions into a neutral form, and some come back with another meaning."""

    FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {}
    FUNCTION_PARSERS: ClassVar[dict[str, Callable[..., Any]]] = {
        name: DuckDBParser.FUNCTION_PARSERS[name] for name in _WITH_OWN_SYNTAX
    }


def parse(sql: str) -> Node:
    """One statement or expression. Calls are `exp.Anonymous`."""
    try:
        found = _Parser(dialect=_DIALECT).parse(_DIALECT.tokenize(sql), sql)
    except (SqlglotError, RecursionError):
        raise Unmaintainable("it has syntax that only DuckDB itself can read") from None
    statements = [each for each in found if each and not isinstance(each, exp.Semicolon)]
    if len(statements) != 1:
        raise Unmaintainable("it is not one statement")
    return statements[0]


def write(node: Node) -> str:
    try:
        return _DIALECT.generate(
            node, normalize_functions="lower", comments=False, unsupported_level=ErrorLevel.RAISE
        )
    except (SqlglotError, RecursionError):
        raise Unmaintainable("it has syntax that only DuckDB itself can read") from None


def function_name(node: Node | None) -> str | None:
    return node.name.lower() if isinstance(node, exp.Anonymous) else None


def bare(node: Node) -> Node:
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def conjuncts(node: Node) -> Iterator[Node]:
    node = bare(node)
    if isinstance(node, exp.And):
        yield from conjuncts(node.this)
        yield from conjuncts(node.expression)
    else:
        yield node


def rewrite(node: Node, replace: Callable[[Node], Node | None]) -> Node:
    """A copy in which the outermost nodes that have a replacement are replaced."""
    return node.transform(lambda each: replace(each) or each)
