"""A SELECT's FROM clause, and what the names in its expressions mean."""

from sqlglot import exp

from rtdw_cli.incremental.core.plan import Source, Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, bare, conjuncts, rewrite, write
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier


class Scope:
    def __init__(self, connection: Connection, select: exp.Select) -> None:
        self.conditions: list[str] = []
        self.aliases: dict[str, Node] = {}  # of the select list, resolved
        self.star: list[tuple[str, str]] = []  # what * stands for: aliases and columns
        self._connection = connection
        self._sources: dict[str, Source] = {}  # with all their columns
        self._read: set[tuple[str, str]] = set()
        if not select.args.get("from_"):
            raise Unmaintainable("it reads no table")
        self._add(select.args["from_"].this)
        for join in select.args.get("joins") or []:
            self._join(join)

    @property
    def sources(self) -> tuple[Source, ...]:
        """With the columns that have been resolved so far."""
        return tuple(
            Source(
                alias,
                source.table,
                {name: type_ for name, type_ in source.columns.items() if (alias, name) in self._read},
                source.left_join_on,
            )
            for alias, source in self._sources.items()
        )

    def columns_of(self, alias: str) -> list[tuple[str, str]]:
        if alias.lower() not in self._sources:
            raise Unmaintainable(f"it has {alias}.*, which is not a table's columns")
        return [(alias.lower(), name) for name in self._sources[alias.lower()].columns]

    def column(self, alias: str, name: str) -> Node:
        self._read.add((alias, name))
        return exp.column(name, alias, quoted=True)

    def require(self, condition: Node) -> None:
        self.conditions += [write(each) for each in conjuncts(self.resolve(condition))]

    def resolve(self, node: Node) -> Node:
        """The expression with each column as "alias"."column", and the select list's aliases written out."""
        return bare(rewrite(node, self._meaning))

    def _meaning(self, node: Node) -> Node | None:
        if not isinstance(node, exp.Column):
            return None
        first, *fields = (part.name for part in node.parts)
        found = None
        if fields and first.lower() in self._sources:
            found = self._find(fields[0], self.columns_of(first))
            fields = fields[bool(found) :]
        found = found or self._find(first, self.star)
        if found is None and first.lower() in self.aliases:
            found = exp.Paren(this=self.aliases[first.lower()].copy())
        if found is None:
            raise Unmaintainable(f"it reads {write(node)}, which is not a column")
        for field in fields:
            found = exp.Dot(this=exp.Paren(this=found), expression=exp.to_identifier(field, quoted=True))
        return found

    def _find(self, name: str, among: list[tuple[str, str]]) -> Node | None:
        found = [each for each in among if each[1] == name] or [
            each for each in among if each[1].lower() == name.lower()
        ]
        return self.column(*found[0]) if found else None

    def _add(self, table: Node) -> str:
        clauses = {name for name, value in table.args.items() if value} - {"this", "db", "alias"}
        is_plain = isinstance(table, exp.Table) and isinstance(table.this, exp.Identifier) and not clauses
        if not is_plain or table.alias_column_names:
            raise Unmaintainable(f"it reads {write(table)[:60]}, which is not just a table")
        path = [name for name in (table.text("db"), table.name) if name]
        relation = self._connection.sql(f"FROM {'.'.join(map(identifier, path))}")
        alias = table.alias_or_name.lower()
        if alias in self._sources:
            raise Unmaintainable(f"it has two tables called {alias}")
        columns = dict(zip(relation.columns, map(str, relation.types), strict=True))
        self._sources[alias] = Source(alias, ".".join(path).lower().removeprefix("main."), columns)
        self.star += self.columns_of(alias)
        return alias

    def _join(self, join: exp.Join) -> None:
        if join.method or join.side not in ("", "LEFT") or join.kind not in ("", "INNER", "CROSS", "OUTER"):
            words = " ".join(filter(None, (join.method, join.side, join.kind)))
            raise Unmaintainable(f"it has a join that is {words}, not inner or left")
        before = list(self.star)
        alias = self._add(join.this)
        conditions = list(conjuncts(self.resolve(join.args["on"]))) if join.args.get("on") else []
        for name in (each.name for each in join.args.get("using") or []):
            if sum(column.lower() == name.lower() for _, column in before) > 1:
                raise Unmaintainable(f"several tables before USING have a column {name}")
            ours = self._find(name, self.columns_of(alias))
            conditions.append(exp.EQ(this=self._find(name, before), expression=ours))
            self.star = [each for each in self.star if (each[0], each[1].lower()) != (alias, name.lower())]
        written = [write(each) for each in conditions]
        if join.side:
            source = self._sources[alias]
            on = " AND ".join(f"({each})" for each in written)
            self._sources[alias] = Source(alias, source.table, source.columns, on)
        else:
            self.conditions += written
