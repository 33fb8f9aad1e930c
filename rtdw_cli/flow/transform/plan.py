"""A rule bound to its table's columns: what each output column reads, and which of them are the key."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import duckdb
from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.flow.transform import syntax
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.flow.transform.scope import ROW, Scope, UnknownColumn
from rtdw_cli.flow.transform.syntax import Node
from rtdw_cli.sql import spelling
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.sql.volatility import WITHOUT_PARENTHESES, may_vary
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import RESERVED, Shape

_UNKNOWN_COLUMN = re.compile(
    r'Referenced (?:column|table) "?(.+?)"? (?:was )?not found'
    r'|(?:Table|Values list) "(.+?)" does not have a column named "(.+?)"'
)
_STAND_INS = (types.UNKNOWN, "timestamp", "double", types.TEXT, "json", "bigint")
_MOST_GUESSES = 250
_HASHES = ("mask", "md5", "sha1", "sha256")


@dataclass(frozen=True)
class Output:
    name: str
    reads: frozenset[str]
    copies: str | None  # the column that it passes on untouched, which then needs no SQL and no type
    sql: str = ""
    type: str = ""
    uses_joins: bool = False


class Plan:
    def __init__(self, connection: Connection, rule: Rule, shape: Shape) -> None:
        self.connection, self.rule = connection, rule
        self.unseen: list[str] = []  # what the rule names and the table lacks; it reads as null
        self._types = shape.types
        while True:
            try:
                self._bind()
                break
            except UnknownColumn as unknown:
                self.unseen.append(unknown.name)
                self._types[unknown.name] = "json" if unknown.is_nested else types.UNKNOWN
        self._source_key = shape.key
        kept = [(each.name, each.copies) for each in self.outputs[: len(shape.columns)]]
        # Whether each line can go on as it came, with any new columns added at its end.
        self.extends = (
            not rule.new_name and not self.unseen and kept == [(name, name) for name in shape.columns]
        )

    @cached_property
    def key(self) -> list[Output]:
        return [self._key_output(name) for name in self._source_key]

    @cached_property
    def reads(self) -> frozenset[str]:
        """The columns that SQL needs."""
        computed = (each.reads for each in self.outputs if not each.copies)
        return self.filter_reads.union(self.scope.join_reads, *computed)

    @cached_property
    def needs(self) -> frozenset[str] | None:
        """The columns to parse, or None for all. A rule that `extends` needs the others only for old rows."""
        if self.unseen or self.scope.stars > self.extends:
            return None
        outputs = self.outputs[len(self._types) :] if self.extends else self.outputs
        # New names too, since a column that took one would clash with it, or hide its alias.
        return self.reads.union(
            self._source_key, (each.name for each in outputs), *(e.reads for e in outputs)
        )

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether the same row always gives the same result."""
        select = self.rule.select
        bare = {node["column_names"][0] for node in syntax.walk(select) if node.get("column_names")}
        clocks = {name.lower() for name in bare if name not in self._types} & WITHOUT_PARENTHESES
        return not clocks and not any(map(may_vary, syntax.functions(select)))

    def _bind(self) -> None:
        connection, condition = self.connection, self.rule.select["where_clause"]
        try:
            self.scope = scope = Scope(connection, self.rule, self._types)
            items = scope.items()
            condition = scope.resolve(condition)
            self.where = syntax.spell_expression(connection, condition) if condition else "true"
            computed = {
                place: syntax.spell_expression(connection, expression)
                for place, (_, expression) in enumerate(items)
                if not scope.source_column(expression)
            }
            self._type_nulls([*(expression for _, expression in items), *syntax.terms(condition)])
            # Bare names too, for DuckDB to say if one is ambiguous.
            bare = [each for each in self.rule.select["select_list"] if scope.source_column(each)]
            checked = [syntax.spell_expression(connection, each) for each in bare if scope.join_sql]
            fields = [*computed.values(), *checked, ROW]
            found = connection.sql(f"{scope.query(fields)} WHERE {self.where}").types
        except duckdb.Error as error:
            raise self._explain(error) from None
        if len(found) != len(fields):
            raise self.rule.refusal("an expression makes several columns.", "Name each field that you want.")
        sql_types = dict(zip(computed, found, strict=False))
        self._expressions = dict(items)
        self.filter_reads = scope.filter_reads | scope.reads(condition)
        self.outputs = [
            Output(name, scope.reads(expression), scope.source_column(expression))
            if place not in computed
            else Output(
                name,
                scope.reads(expression),
                None,
                *_held(computed[place], sql_types[place]),
                scope.uses_joins(expression),
            )
            for place, (name, expression) in enumerate(items)
        ]
        self._check_names()

    def _type_nulls(self, expressions: list[Node]) -> None:
        """A column of only nulls has no type, so DuckDB can't choose an hour() for it. Any will do."""
        for expression in expressions:
            names = sorted(
                name for name in self.scope.reads(expression) if self._types[name] == types.UNKNOWN
            )
            if not names or self.scope.source_column(expression):
                continue
            sql = syntax.spell_expression(self.connection, expression)
            for guess in islice(product(_STAND_INS, repeat=len(names)), _MOST_GUESSES):
                self._types.update(zip(names, guess, strict=True))
                try:
                    self.connection.sql(self.scope.query([sql])).types  # noqa: B018
                    break
                except duckdb.Error as error:
                    if _UNKNOWN_COLUMN.search(str(error)):
                        raise
            else:
                self._types.update(dict.fromkeys(names, types.UNKNOWN))

    def _explain(self, error: duckdb.Error) -> Exception:
        message = str(error).partition("\n")[0]
        if match := _UNKNOWN_COLUMN.search(message):
            first, _ = syntax.chain(self.rule.select["from_table"])
            name = match[1] or match[3]
            is_ours = not match[2] or match[2].lower() == (first["alias"] or first["table_name"]).lower()
            if is_ours and name.lower() not in map(str.lower, self._types):
                return UnknownColumn(name, "Referenced table" in message)
        if ROW in message and "GROUP BY" in message:  # an aggregate inside a macro
            return self.rule.refusal("an aggregate needs other rows, but a rule sees one at a time.")
        if self.rule.lookups and re.search("right side of join|does not have a column", message):
            held = {
                name: self.connection.sql(f"FROM {identifier(name)}") for name in sorted(self.rule.lookups)
            }
            headers = (f"The columns of {name}: {', '.join(each.columns)}" for name, each in held.items())
            return self.rule.refusal(message, "\n".join(headers))
        if self.unseen:
            message += f" No row has had {', '.join(self.unseen)}."
        remedy = "To read a column as another type, cast it, or declare it: --type COLUMN=TYPE"
        return self.rule.refusal(message, remedy if re.search("type|cast", message) else None)

    def _check_names(self) -> None:
        seen: dict[str, Output] = {}
        for output in self.outputs:
            if output.name in RESERVED:
                raise self.rule.refusal(
                    f"{output.name} is a reserved name.", "To rename the table, begin with: -- name: NEW_NAME"
                )
            other = seen.setdefault(output.name.lower(), output)
            differ_as_sent = other.copies == other.name != output.name == output.copies
            if other is not output and not differ_as_sent:
                raise self.rule.refusal(
                    f"two columns are named {output.name}.",
                    f"Rename one with AS, or replace the first: SELECT * REPLACE (... AS {output.name})",
                )

    def _key_output(self, name: str) -> Output:
        candidates = [each for each in self.outputs if self._tells_apart(self._expressions[each.name], name)]
        if not candidates:
            raise self.rule.refusal(
                f"{name} is the key of {self.rule.table}; without it no change could find its row.",
                f"Select {name}. It may be renamed, cast to text, or hidden by mask({name}).",
            )
        return min(candidates, key=lambda each: (each.name != name, not each.copies))

    def _tells_apart(self, expression: Node, name: str) -> bool:
        """Whether different values of the column surely give different results."""
        is_integer = self._types[name] in (*types.INTEGERS, types.UNKNOWN)
        if expression["class"] == "CAST" and not expression["try_cast"]:
            target = syntax.spell_expression(self.connection, expression).rpartition(" AS ")[2][:-1]
            target = types.canonical(target.strip('"'))
            is_exact = target == types.TEXT or (is_integer and target in types.INTEGERS)
            return is_exact and self._tells_apart(expression["child"], name)
        function = expression.get("function_name", "").lower()
        if function in (*_HASHES, "||", "concat") or (is_integer and function in ("+", "-")):
            arguments = [each["expression"] for each in expression["arguments"]]
            varying = [each for each in arguments if each["class"] != "CONSTANT"]
            return len(varying) == 1 and self._tells_apart(varying[0], name)
        return self.scope.source_column(expression) == name


def _held(sql: str, sql_type: DuckDBPyType) -> tuple[str, str]:
    """SQL for the value as the stream holds it, and its type there."""
    sql = f"({sql})"
    if sql_type.id == "null":
        return f"{sql}::VARCHAR", types.TEXT
    type_ = types.TEXT if sql_type.id == "enum" else types.canonical(str(sql_type))
    is_native = types.stored_as(type_) == type_ and type_ != "uuid" and sql_type.id != "enum"
    return sql if is_native else spelling.as_text(sql, sql_type), type_
