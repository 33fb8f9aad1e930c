"""Translating a query. Spark sees none of the user's names: tables are t1, t2, … and columns c0, c1, …"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from sqlglot import exp

from rtdw_cli.serving.spark import aggregates, operators, texts, times  # noqa: F401 (they register their rules)
from rtdw_cli.serving.spark.expressions import Expressions, only
from rtdw_cli.serving.spark.oracle import Oracle
from rtdw_cli.serving.spark.values import Untranslatable, Value, cast

_MODIFIERS = "with_ order limit offset"


class Relation(NamedTuple):
    sql: str  # a query; or among the tables in scope, a name
    names: Sequence[str]  # in lower case
    columns: Sequence[Value]

    @classmethod
    def of(cls, sql: str, names: Sequence[str], values: Sequence[Value]) -> "Relation":
        columns = [value._replace(sql=f"c{index}") for index, value in enumerate(values)]
        return cls(sql, [name.lower() for name in names], columns)


class Scope(NamedTuple):
    tables: Mapping[str, Relation]  # that FROM may name
    sources: ChainMap[str, Relation]  # that it has named, here and in the queries around, by alias


class Queries:
    def __init__(self, oracle: Oracle, tz: str) -> None:
        self._oracle = oracle
        self._tz = tz
        self._aliases = (f"t{number}" for number in count(1))

    def translate(self, node: exp.Expr, scope: Scope) -> Relation:
        """sqlglot must have qualified it."""
        if isinstance(node, exp.Subquery):
            only(node, "this alias")
            return self.translate(node.this, scope)
        named = []
        if with_ := node.args.get("with_"):
            only(with_, "expressions")
            for each in with_.expressions:
                only(each, "this alias materialized")
                body, name = _renamed(self.translate(each.this, scope), each), next(self._aliases)
                named.append(f"{name} AS ({body.sql})")
                scope = scope._replace(tables={**scope.tables, each.alias.lower(): body._replace(sql=name)})
        if isinstance(node, exp.Select):
            result = self._select(node, scope._replace(sources=scope.sources.new_child()))
        elif isinstance(node, exp.SetOperation):
            result = self._combined(node, scope)
        else:
            raise Untranslatable(node)
        head, x = f"WITH {', '.join(named)} " if named else "", self._expressions(scope)
        return result._replace(sql=head + result.sql + _limits(x, node))

    def _select(self, node: exp.Select, scope: Scope) -> Relation:
        only(node, f"expressions from_ joins where group having qualify distinct {_MODIFIERS}")
        x = self._expressions(scope)
        body = self._from(node, x, scope)
        outputs = [each.unalias() for each in node.expressions]
        values = [x.value(each) for each in outputs]
        if where := node.args.get("where"):
            body += f" WHERE {x.sql(where.this, 'boolean')}"
        if keys := _group_keys(node, outputs):
            body += f" GROUP BY {', '.join(dict.fromkeys(map(x.sql, keys)))}"
        result = Relation.of("", [each.alias_or_name for each in node.expressions], values)

        # Sort keys and late conditions are computed as further columns, where Spark can always resolve them.
        fields = [value.sql for value in values]

        def field(sql: str) -> str:
            fields.extend([] if sql in fields else [sql])
            return f"c{fields.index(sql)}"

        conditions = [each.this for name in ("having", "qualify") if (each := node.args.get(name))]
        if node.args.get("having") and (node.args.get("qualify") or node.find(exp.Window) or not keys):
            body += f" HAVING {x.sql(conditions.pop(0), 'boolean')}"  # it must come before the windows
        kept = " AND ".join(field(x.sql(each, "boolean")) for each in conditions) or "true"
        order = [
            x.sort_key(each, field(x.sql(key) if place is None else x.sql(outputs[place])))
            for each, key, place in _sort_keys(node, result)
        ]
        if distinct := node.args.get("distinct"):
            only(distinct, "")
            _require_comparable(values)
        inner = f"SELECT {', '.join(f'{sql} AS c{index}' for index, sql in enumerate(fields))}{body}"
        if not (conditions or order or distinct):
            return result._replace(sql=inner)
        listed = ", ".join(column.sql for column in result.columns)
        outer = f"SELECT {'DISTINCT ' if distinct else ''}{listed} FROM ({inner}) WHERE {kept}"
        return result._replace(sql=outer + (f" ORDER BY {', '.join(order)}" if order else ""))

    def _from(self, node: exp.Select, x: Expressions, scope: Scope) -> str:
        if not node.args.get("from_"):
            return ""
        sql, has_comma = f" FROM {self._source(node.args['from_'].this, scope)}", False
        for join in node.args.get("joins") or ():
            only(join, "this on side kind")
            on = join.args.get("on")
            # DuckDB joins what is after a comma first, which matters only to these.
            if has_comma and join.side in ("RIGHT", "FULL"):
                raise Untranslatable("a RIGHT or FULL JOIN after a comma")
            has_comma |= not on
            sql += f" {join.side} {join.kind} JOIN {self._source(join.this, scope)}"
            sql += f" ON {x.sql(on, 'boolean')}" if on else ""
        return sql

    def _source(self, node: exp.Expr, scope: Scope) -> str:
        if isinstance(node, exp.Subquery):
            relation = self.translate(node, scope)
            relation = relation._replace(sql=f"({relation.sql})")
        elif isinstance(node, exp.Table) and node.name.lower() in scope.tables:
            only(node, "this alias")
            relation = scope.tables[node.name.lower()]
        else:
            raise Untranslatable(node)
        alias = next(self._aliases)
        scope.sources[node.alias_or_name.lower()] = _renamed(relation, node)._replace(sql=alias)
        return f"{relation.sql} AS {alias}"

    def _combined(self, node: exp.SetOperation, scope: Scope) -> Relation:
        only(node, f"this expression distinct {_MODIFIERS}")
        sides = [self.translate(side, scope) for side in (node.this, node.expression)]
        pairs = list(zip(*(side.columns for side in sides), strict=True))
        common = [self._oracle.common([left.type, right.type]) for left, right in pairs]
        selects = []
        for side in sides:
            values = [cast(*each, self._tz) for each in zip(side.columns, common, strict=True)]
            listed = ", ".join(f"{value.sql} AS c{index}" for index, value in enumerate(values))
            selects.append(f"SELECT {listed} FROM ({side.sql})")
        is_plain = (
            isinstance(node, exp.Union) and not node.args.get("distinct") and not node.args.get("order")
        )
        if not is_plain or any(left.is_opaque != right.is_opaque for left, right in pairs):
            _require_comparable([column for pair in pairs for column in pair])
        result = Relation.of("", sides[0].names, values)
        sql = f" {node.key} {'DISTINCT' if node.args.get('distinct') else 'ALL'} ".join(selects)
        keys, x = _sort_keys(node, result), self._expressions(scope)
        if any(place is None for _, _, place in keys):
            raise Untranslatable(node.args["order"])
        order = ", ".join(x.sort_key(each, f"c{place}") for each, _, place in keys)
        return result._replace(sql=f"{sql} ORDER BY {order}" if order else sql)

    def _expressions(self, scope: Scope) -> Expressions:
        def subquery(node: exp.Expr) -> tuple[str, list[Value]]:
            if "relation" not in node.meta:  # once, so that it has the same aliases wherever it is repeated
                node.meta["relation"] = self.translate(node, scope)
            return node.meta["relation"].sql, list(node.meta["relation"].columns)

        return Expressions(self._oracle, self._tz, partial(_column, scope), subquery)


def _column(scope: Scope, node: exp.Column) -> Value:
    name = node.name.lower()
    # In ORDER BY, sqlglot leaves bare a name that a result has too. In an expression it is the source's.
    sources = [scope.sources.get(node.table.lower())] if node.table else scope.sources.maps[0].values()
    found = [
        column._replace(sql=f"{source.sql}.{column.sql}")
        for source in filter(None, sources)
        for each, column in zip(source.names, source.columns, strict=True)
        if each == name
    ]
    if len(found) != 1:
        raise Untranslatable(
            f"the name {node.name} here", "Give each column a name of its own, or repeat its expression.\n"
        )
    return found[0]


def _renamed(relation: Relation, node: exp.Expr) -> Relation:
    names = [name.lower() for name in node.alias_column_names]
    return relation._replace(names=[*names, *relation.names[len(names) :]])


def _group_keys(node: exp.Select, outputs: list[exp.Expr]) -> list[exp.Expr]:
    if not (group := node.args.get("group")):
        return []
    only(group, "expressions all")
    if group.args.get("all"):
        if not any(each.find(exp.Column, exp.AggFunc) for each in outputs):
            raise Untranslatable("GROUP BY ALL of constants")
        return [each for each in outputs if each.find(exp.Column) and not each.find(exp.AggFunc, exp.Window)]
    return [outputs[int(each.name) - 1] if each.is_int else each for each in group.expressions]


def _sort_keys(node: exp.Expr, result: Relation) -> list[tuple[exp.Expr, exp.Expr, int | None]]:
    """Each with its direction, and its place among the results if it names one."""
    keys: list[tuple[exp.Expr, exp.Expr, int | None]] = []
    for each in node.args["order"].expressions if node.args.get("order") else ():
        key, name = each.this, each.this.name.lower()
        if isinstance(key, exp.Var) and name == "all":
            keys += [(each, key, place) for place in range(len(result.names))]
        elif isinstance(key, exp.Column) and not key.table and name in result.names:
            if result.names.count(name) > 1:
                raise Untranslatable(f"sorting by {name}, which two results are named")
            keys.append((each, key, result.names.index(name)))
        else:
            keys.append((each, key, int(name) - 1 if key.is_int else None))
    return keys


def _limits(x: Expressions, node: exp.Expr) -> str:
    clauses = [clause for name in ("limit", "offset") if (clause := node.args.get(name))]
    for clause in clauses:
        only(clause, "expression")
    return "".join(f" {clause.key} {x.count(clause.expression)}" for clause in clauses)


def _require_comparable(values: Sequence[Value]) -> None:
    if opaque := [value.type for value in values if value.is_opaque]:
        raise Untranslatable(f"comparing values of the type {opaque[0]}, which is published as text")
