"""From a SELECT to its plan."""

import duckdb
from sqlglot import exp

from rtdw_cli.incremental.core import delta, state
from rtdw_cli.incremental.core.measures import Measures, has_aggregate, is_aggregate
from rtdw_cli.incremental.core.plan import Field, Plan, Unmaintainable
from rtdw_cli.incremental.core.scope import Scope
from rtdw_cli.incremental.core.syntax import Node, bare, function_name, parse, rewrite, write
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.volatility import CLOCKS, may_vary

_CLAUSES = {"expressions", "from_", "joins", "where", "group", "having", "distinct", "order"}
_ACROSS_GROUPS = {"qualify", "limit", "offset"}
_CLOCKS = (exp.CurrentDate, exp.CurrentTime, exp.CurrentTimestamp, exp.Localtime, exp.Localtimestamp)
_UNFOLLOWED = (
    ((exp.Query, exp.Exists), "a subquery"),
    ((exp.Rollup, exp.Cube, exp.GroupingSets), "grouping sets"),
    ((exp.Collate,), "COLLATE"),
    ((exp.PositionalColumn,), "a column by position"),
    ((exp.Placeholder, exp.Parameter), "a parameter"),
)


class BadFirstKey(Unmaintainable):
    """The fault is in `first_key`, not in the SELECT."""


def analyze(
    connection: Connection,
    sql: str,
    across_groups: bool = False,
    first_key: str | None = None,
    clock: bool = False,
) -> Plan:
    """ORDER BY is ignored, unless `across_groups`, which also allows windows and LIMIT over the groups.

    `first_key` is a column or an expression to group by as well, as `_first`. `clock` allows now().
    """
    connection.extract_statements(sql)  # DuckDB explains a mistake better
    select = parse(sql)
    if not isinstance(select, exp.Select):
        raise Unmaintainable("it is not a single SELECT")
    original = connection.sql(sql)
    columns = list(zip(original.columns, map(str, original.types), strict=True))
    _check(select, across_groups, clock)
    try:
        plan = _Analysis(connection, select, across_groups).plan(columns, first_key)
        # Binding what we have made of it catches all that was misread, such as an unknown aggregate.
        inputs = delta.empty_inputs(plan.sources)
        if plan.is_grouped:
            made = state.result(plan, state.from_scratch(plan, inputs))
        else:
            in_where = [f"({each.sql}) IS NULL" for each in plan.outputs]  # where no aggregate may be
            made = f"({delta.joined_rows(plan, inputs, ['1'], in_where)})"
        connection.sql(f"FROM {made}")
    except duckdb.Error as error:
        raise Unmaintainable(f"it can't be taken apart ({str(error).splitlines()[0]})") from error
    return plan


def is_clock(node: Node) -> bool:
    """Whether this very node reads the time of day."""
    return isinstance(node, _CLOCKS) or (function_name(node) in CLOCKS and is_volatile(node))


def is_volatile(node: Node) -> bool:
    """Whether this very node's value can change while no row does."""
    name = function_name(node) or ""
    return isinstance(node, _CLOCKS) or (may_vary(name) and (name != "age" or len(node.expressions) <= 1))


def _check(select: exp.Select, across_groups: bool, clock: bool) -> None:
    allowed = _CLAUSES | (_ACROSS_GROUPS if across_groups else set())
    for clause, value in select.args.items():
        if value and clause not in allowed:
            raise Unmaintainable(f"it has {'WINDOW' if clause == 'windows' else clause.strip('_').upper()}")
    if select.args.get("distinct") and select.args["distinct"].args.get("on"):
        raise Unmaintainable("it has DISTINCT ON")
    for node in select.walk():
        for kinds, words in _UNFOLLOWED:
            if isinstance(node, kinds) and node is not select:
                raise Unmaintainable(f"it has {words}")
        if isinstance(node, exp.Window) and not across_groups:
            raise Unmaintainable("it has a window function")
        if is_volatile(node) and not (clock and is_clock(node)):
            raise Unmaintainable(f"{write(node)} changes while no row does")
        if isinstance(node, exp.Dot) and function_name(node.expression) and not node.this.find(exp.Column):
            # In x.upper(), x may be a column or a schema, so it is not known what the call reads.
            raise Unmaintainable(f"it calls {function_name(node.expression)}() after a dot, not as f(x)")
        if function_name(node) in ("columns", "unnest", "unlist", "grouping", "grouping_id"):
            raise Unmaintainable(f"it has {function_name(node)}()")


class _Analysis:
    def __init__(self, connection: Connection, select: exp.Select, across_groups: bool) -> None:
        self._connection = connection
        self._select = select
        self._across_groups = across_groups
        self._scope = Scope(connection, select)
        self._measures = Measures(self._type_of)
        self._keys: dict[str, str] = {}  # names, by SQL
        self._items = [item for each in select.expressions for item in self._expand(each)]

    def plan(self, columns: list[tuple[str, str]], first_key: str | None) -> Plan:
        clauses, scope = self._select.args, self._scope
        if len(columns) != len(self._items):
            raise Unmaintainable("an item of its select list makes several columns")
        if clauses.get("where"):
            scope.require(clauses["where"].this)
        aggregates = bool(
            clauses.get("group") or clauses.get("having") or any(map(has_aggregate, self._items))
        )
        distinct = bool(clauses.get("distinct"))
        if not aggregates and (self._select.find(exp.Window) or (not distinct and clauses.get("limit"))):
            raise Unmaintainable("it has LIMIT or a window function over rows")
        if not aggregates and not distinct:
            if clauses.get("offset"):
                raise Unmaintainable("it has OFFSET")
            outputs = (Field(n, write(item), t) for item, (n, t) in zip(self._items, columns, strict=True))
            return Plan(scope.sources, tuple(scope.conditions), tuple(outputs))
        if aggregates and distinct and not self._across_groups:
            raise Unmaintainable("it has DISTINCT over groups")

        for key in self._grouping() if aggregates else self._items:
            self._keys.setdefault(write(key), f"_k{len(self._keys)}")
        values = [write(self._over_state(item)) for item in self._items]
        having = write(self._after_grouping(clauses["having"].this)) if clauses.get("having") else None
        ending = self._ending([name.lower() for name, _ in columns]) if self._across_groups else ""
        keys = [(name, sql) for sql, name in self._keys.items()]
        if first_key is not None:
            keys.insert(0, ("_first", write(self._first_key(first_key))))
        return Plan(
            scope.sources,
            tuple(scope.conditions),
            tuple(Field(name, value, type_) for value, (name, type_) in zip(values, columns, strict=True)),
            is_grouped=True,
            keys=tuple(Field(name, sql, self._type_of(sql)) for name, sql in keys),
            parts=tuple(self._measures.parts.values()),
            having=having,
            distinct=distinct and aggregates,
            ending=ending,
        )

    def _expand(self, item: Node) -> list[Node]:
        scope = self._scope
        star = item.this if isinstance(item, exp.Column) else item
        if not isinstance(star, exp.Star):
            resolved = scope.resolve(item.unalias())
            if item.alias:
                scope.aliases[item.alias.lower()] = resolved
            return [resolved]
        if any(value for clause, value in star.args.items() if clause != "except_"):
            raise Unmaintainable(f"it has {write(item)}")
        left_out = {(each.table.lower(), each.name.lower()) for each in star.args.get("except_") or []}
        return [
            scope.column(alias, name)
            for alias, name in (scope.star if star is item else scope.columns_of(item.text("table")))
            if not left_out & {("", name.lower()), (alias, name.lower())}
        ]

    def _first_key(self, text: str) -> Node:
        try:
            return self._column_or_expression(text)
        except Unmaintainable as reason:
            raise BadFirstKey(str(reason)) from None

    def _column_or_expression(self, text: str) -> Node:
        names = [name.lower() for _, name in self._scope.star]
        node = exp.column(text, quoted=True) if text.lower() in names else parse(text)
        if any(map(is_volatile, node.walk())) or node.find(exp.Query, exp.Window) or has_aggregate(node):
            raise Unmaintainable("it does not depend on the row alone")
        for column in node.find_all(exp.Column):
            if not column.table and names.count(column.name.lower()) > 1:
                raise Unmaintainable(f"several of its tables have {column.name}; write TABLE.{column.name}")
        return self._scope.resolve(node)

    def _grouping(self) -> list[Node]:
        group = self._select.args.get("group")
        if not group:
            return []
        if group.args.get("all"):
            if not any(has_aggregate(item) or item.find(exp.Column) for item in self._items):
                raise Unmaintainable(
                    "its GROUP BY ALL has nothing to group by"
                )  # DuckDB then keeps every row
            plain = (item for item in self._items if not has_aggregate(item) and not item.find(exp.Window))
            return [item for item in plain if item.find(exp.Column)]
        listed = [
            key
            for each in group.expressions
            for key in (each.expressions if isinstance(each, exp.Tuple) else [each])
        ]
        return [
            self._items[int(key.name) - 1] if key.is_int else self._scope.resolve(key)
            for key in map(bare, listed)
        ]

    def _over_state(self, resolved: Node) -> Node:
        def replace(node: Node) -> Node | None:
            if is_aggregate(node):
                return exp.Var(this=self._measures.value(node))
            if node.find(exp.Column) and (key := self._keys.get(write(node))):
                return exp.Var(this=key)
            if isinstance(node, exp.Column):
                raise Unmaintainable(f"it reads {write(node)} in a way that is not a known aggregate")
            return None

        return rewrite(resolved, replace)

    def _after_grouping(self, clause: Node) -> Node:
        """Here a name is a column if that is grouped or aggregated, and otherwise an alias."""

        def replace(node: Node) -> Node | None:
            if is_aggregate(node):
                return self._scope.resolve(node)
            if not node.find(exp.Column):
                return None
            resolved = self._scope.resolve(node)
            if write(resolved) in self._keys:
                return exp.Paren(this=resolved)
            if not isinstance(node, exp.Column):
                return None
            aliased = None if node.table else self._scope.aliases.get(node.name.lower())
            return exp.Paren(this=aliased.copy() if aliased else resolved)

        return self._over_state(rewrite(clause, replace))

    def _ending(self, names: list[str]) -> str:
        """`names` are the outputs', in lower case."""
        clauses, words = self._select.args, []
        if clauses.get("qualify"):
            words.append(f"QUALIFY {write(self._after_grouping(clauses['qualify'].this))}")
        if clauses.get("order"):
            order = clauses["order"].copy()
            for each in order.expressions:
                each.set("this", self._sort_key(bare(each.this), names))
            words.append(write(order))
        words += [write(clauses[name]) for name in ("limit", "offset") if clauses.get(name)]
        return " ".join(words)

    def _sort_key(self, node: Node, names: list[str]) -> Node:
        if node.is_int or isinstance(node, exp.Var):  # a position, or ALL
            return node
        if isinstance(node, exp.Column) and not node.table and node.name.lower() in names:
            if (
                len(
                    {
                        write(self._items[place])
                        for place, name in enumerate(names)
                        if name == node.name.lower()
                    }
                )
                > 1
            ):
                raise Unmaintainable(f"it sorts by {node.name}, which names two columns")
            return exp.Literal.number(1 + names.index(node.name.lower()))
        return self._after_grouping(node)

    def _type_of(self, sql: str) -> str:
        sources = self._scope.sources
        tables = delta.from_clause(sources, delta.empty_inputs(sources))
        return str(self._connection.sql(f"SELECT {sql} FROM {tables}").types[0])
