"""SQL to a tree and back, with every function call left just as it was written."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from sqlglot import ErrorLevel, TokenType, exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import SqlglotError
from sqlglot.generators.duckdb import DuckDBGenerator
from sqlglot.parsers.duckdb import DuckDBParser

from rtdw_cli.incremental.core.plan import Unmaintainable

Node = exp.Expr

_WITH_OWN_SYNTAX = ("CAST", "TRY_CAST", "EXTRACT", "TRIM", "SUBSTRING", "POSITION", "OVERLAY")

logging.getLogger("sqlglot").disabled = True


class _Generator(DuckDBGenerator):
    def withingroup_sql(self, expression: exp.WithinGroup) -> str:
        return f"{self.sql(expression, 'this')} WITHIN GROUP ({self.sql(expression, 'expression').strip()})"


class _Dialect(DuckDB):
    Generator = _Generator
    NORMALIZE_NOT_NULL = False

    def to_json_path(self, path: Node | None) -> Node | None:
        return path  # sqlglot would take the key 'a.b' for a path


_DIALECT = _Dialect()


class _Parser(DuckDBParser):
    """sqlglot's own translates functions into a neutral form, and some come back with another meaning."""

    FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {}
    FUNCTION_PARSERS: ClassVar[dict[str, Callable[..., Any]]] = {
        name: DuckDBParser.FUNCTION_PARSERS[name] for name in _WITH_OWN_SYNTAX
    }
    # To DuckDB, -> is always JSON's.
    LAMBDAS: ClassVar[dict[TokenType, Callable[..., Any]]] = {
        token: parser for token, parser in DuckDBParser.LAMBDAS.items() if token != TokenType.ARROW
    }

    def _parse_interval(self, *arguments: Any, **options: Any) -> Any:
        """sqlglot makes INTERVAL '1.5 hours' into INTERVAL '1.5' HOURS, which is one hour."""
        text = self._next
        is_interval = self._curr and self._curr.token_type == TokenType.INTERVAL
        if is_interval and text and text.token_type == TokenType.STRING and re.search("[a-zA-Z:]", text.text):
            self._advance(2)
            return exp.Cast(this=exp.Literal.string(text.text), to=exp.DataType.build("interval"))
        return super()._parse_interval(*arguments, **options)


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
