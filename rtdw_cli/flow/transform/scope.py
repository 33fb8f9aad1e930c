"""What the names in a rule stand for, once its table's columns are known."""

from dataclasses import dataclass
from typing import Any

from rtdw_cli.flow.transform import syntax
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.flow.transform.syntax import Node
from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names

BATCH = "rtdw_batch"  # the relation that holds the rows being transformed
ROW = "rtdw_row"  # its column of row numbers


class UnknownColumn(Exception):
    def __init__(self, name: str, is_nested: bool = False) -> None:
        self.name = name
        self.is_nested = is_nested


@dataclass(frozen=True)
class Joined:
    alias: str
    columns: list[str]
    shared: set[str]  # by USING, in lower case
    reads: frozenset[str]  # the stream's columns that decide what matches


class Scope:
    def __init__(self, connection: Connection, rule: Rule, columns: dict[str, str]) -> None:
        self._connection, self._rule, self._types = connection, rule, columns
        first, self._joins = syntax.chain(rule.select["from_table"])
        self.alias: str = first["alias"] or first["table_name"]
        self.labels = dict(zip(columns, distinct_names(columns, [ROW]), strict=True))
        self._names = {label.lower(): name for name, label in self.labels.items()}
        self._aliases: dict[str, Node] = {}
        self._joined: list[Joined] = []
        self.filter_reads: frozenset[str] = frozenset()  # the columns that decide whether a row stays
        self.join_reads: frozenset[str] = frozenset()
        self.filters = bool(rule.select["where_clause"])
        self.join_sql = ""
        self.stars = 0  # how often the rule takes whatever columns there are
        self._with = self._spell(cte_map=rule.select["cte_map"]).removesuffix("SELECT 1")
        for number, join in enumerate(self._joins):
            self._join(join, number)

    def query(self, fields: list[str], reads: frozenset[str] | None = None, joined: bool = True) -> str:
        """A SELECT from the batch, which has only `reads`. Without them it is only for learning types."""
        if reads is None:
            columns = [
                f"{_null(type_)} AS {identifier(self.labels[name])}" for name, type_ in self._types.items()
            ]
            source = f"SELECT {', '.join([f'0 AS {ROW}', *columns])}"
        else:
            source = f"SELECT {', '.join([ROW, *map(self._field, sorted(reads))])} FROM {BATCH}"
        joins = self.join_sql if joined else ""
        return f"{self._with}SELECT {', '.join(fields)} FROM ({source}) AS {identifier(self.alias)}{joins}"

    def items(self) -> list[tuple[str, Node]]:
        """The select list as names and expressions, with stars and earlier aliases written out."""
        items: list[tuple[str, Node]] = []
        for item in self._rule.select["select_list"]:
            if item["class"] == "STAR" and not item["columns"]:
                items += self._star(item)
            elif star := next(
                (each for each in syntax.walk(item, False) if each.get("columns") is True), None
            ):
                items += self._columns(item, star)
            else:
                items.append((item["alias"] or self._default_name(item), expression := self.resolve(item)))
                if item["alias"]:
                    self._aliases[item["alias"].lower()] = expression
        return items

    def resolve(self, tree: Any, bound: frozenset[str] = frozenset()) -> Any:
        """The expression with aliases and whole rows written out, so that it can run by itself."""
        if isinstance(tree, list):
            return [self.resolve(item, bound) for item in tree]
        if not isinstance(tree, dict) or tree.get("type") == "SELECT_NODE":
            return tree
        if tree.get("syntax_type") == "LAMBDA_KEYWORD":
            bound |= {path[0].lower() for path in _paths(tree["lhs"])}
        if tree.get("class") == "STAR":
            raise self._rule.refusal("a * or COLUMNS() can't be used here.", "Name the columns.")
        if tree.get("class") == "COLUMN_REF" and len(path := tree["column_names"]) == 1:
            name = path[0].lower()
            if name not in bound and not self.source_column(tree) and not self._owner(path):
                if name in self._aliases:
                    return self._aliases[name] | {"alias": tree.get("alias", "")}
                if name == self.alias.lower():
                    self.stars += 1
                    members = (f"{literal(each)}: {identifier(label)}" for each, label in self.labels.items())
                    return syntax.parse_expression(self._connection, f"{{{', '.join(members)}}}")
        return {field: self.resolve(child, bound) for field, child in tree.items()}

    def source_column(self, expression: Node) -> str | None:
        """The stream's column, if the expression is nothing but one."""
        path = [part.lower() for part in expression.get("column_names", ())]
        if len(path) == 2 and path[0] == self.alias.lower():
            del path[0]
        return self._names.get(path[0]) if len(path) == 1 else None

    def reads(self, tree: Any) -> frozenset[str]:
        """The stream's columns that an expression depends on, by way of lookups too. It errs towards more."""
        found: set[str] = set()
        for path in _paths(tree):
            if name := self.source_column(syntax.column(*path[:2])) or self.source_column(
                syntax.column(path[0])
            ):
                found.add(name)
            elif owner := self._owner(path):
                found |= owner.reads
        return frozenset(found)

    def uses_joins(self, tree: Any) -> bool:
        return any(
            self._owner(path) and not self.source_column(syntax.column(*path)) for path in _paths(tree)
        )

    def _join(self, join: Node, number: int) -> None:
        right = join["right"]
        alias = right["alias"] or right.get("table_name") or f"rtdw_join_{number}"
        if right["type"] == "JOIN":
            raise self._rule.refusal("joins can't be put in brackets.", "Join one table after another.")
        left = syntax.parse(self._connection, "FROM rtdw_left")["from_table"]
        clause = self._spell(from_table=join | {"left": left, "right": right | {"alias": alias}})
        clause = clause.partition("rtdw_left")[2].removesuffix(")" if "FROM (" in clause[:16] else "")
        shared = {name.lower() for name in join["using_columns"]}
        for name in sorted(shared):
            if name not in self._names and not self._owner([name]):
                raise UnknownColumn(name)
        self.join_sql += clause
        columns: list[str] = []
        if join["join_type"] in ("INNER", "LEFT"):
            columns = self._connection.sql(self.query([f"{identifier(alias)}.*"])).columns
        if join["ref_type"] == "NATURAL":
            raise self._rule.refusal("a NATURAL join would change as columns come.", "Join with USING or ON.")
        reads = self.reads([join["condition"], right, *map(syntax.column, shared)])
        self._joined.append(Joined(alias, columns, shared, reads))
        self.join_reads |= reads
        if join["join_type"] != "LEFT":
            self.filter_reads |= reads
            self.filters = True

    def _star(self, star: Node) -> list[tuple[str, Node]]:
        relation = star["relation_name"].lower()
        self.stars += relation in ("", self.alias.lower())
        found = [(self.alias, name, label) for name, label in self.labels.items()]
        found += [
            (each.alias, name, name)
            for each in self._joined
            for name in each.columns
            if relation or name.lower() not in each.shared
        ]
        if relation and relation not in (
            alias.lower() for alias in (self.alias, *(j.alias for j in self._joined))
        ):
            raise self._rule.refusal(f"{relation}.* names no table of this rule.")
        found = [each for each in found if relation in ("", each[0].lower())]
        excluded = [{"column": name} for name in star["exclude_list"]] + star["qualified_exclude_list"]
        replaced = [({"column": each["key"]}, self.resolve(each["value"])) for each in star["replace_list"]]
        renamed = [(each["key"], each["value"]) for each in star["rename_list"]]
        for mention in (*excluded, *(each for each, _ in replaced + renamed)):
            if not any(_means(mention, *each) for each in found):
                raise UnknownColumn(mention["column"])
        return [
            (
                next((new for mention, new in renamed if _means(mention, *each)), each[1]),
                next(
                    (new for mention, new in replaced if _means(mention, *each)),
                    syntax.column(each[0], each[2]),
                ),
            )
            for each in found
            if not any(_means(mention, *each) for mention in excluded)
        ]

    def _columns(self, item: Node, star: Node) -> list[tuple[str, Node]]:
        """COLUMNS(...), which repeats its expression for each column that it matches."""
        self.stars += 1
        labels, names = (
            self._connection.sql(self.query([sql])).columns
            for sql in (
                syntax.spell_expression(self._connection, star),
                syntax.spell_expression(self._connection, item)
                + (f" AS {identifier(item['alias'])}" if item["alias"] else ""),
            )
        )
        if len(labels) != len(names) or star["replace_list"] or star["rename_list"]:
            raise self._rule.refusal("this form of COLUMNS() is not supported.", "Name the columns.")
        return [
            (name, self.resolve(syntax.substitute(item, star, syntax.column(label))))
            for label, name in zip(labels, names, strict=True)
            if label != ROW
        ]

    def _default_name(self, item: Node) -> str:
        if item["class"] == "COLUMN_REF":
            return self.source_column(item) or str(item["column_names"][-1])
        return syntax.spell_expression(self._connection, item)

    def _owner(self, path: list[str]) -> Joined | None:
        name = path[0].lower()
        owners = (j for j in self._joined if name == j.alias.lower() or name in map(str.lower, j.columns))
        return next(owners, None)

    def _field(self, name: str) -> str:
        label, type_ = identifier(self.labels[name]), self._types[name]
        value = "NULL" if type_ == types.UNKNOWN else f"{in_own_type(label, type_)}::{type_}"
        return f"{value} AS {label}"

    def _spell(self, **clauses: Node) -> str:
        return syntax.spell(self._connection, syntax.parse(self._connection, "SELECT 1") | clauses)


def _null(type_: str) -> str:
    return "NULL" if type_ == types.UNKNOWN else f"NULL::{type_}"


def _paths(tree: Any) -> list[list[str]]:
    return [node["column_names"] for node in syntax.walk(tree) if node.get("class") == "COLUMN_REF"]


def _means(mention: Node, table: str, name: str, label: str) -> bool:
    """Case is ignored, so leaving out email also leaves out Email."""
    return mention["column"].lower() in (name.lower(), label.lower()) and (
        mention.get("table", "").lower() in ("", table.lower())
    )
