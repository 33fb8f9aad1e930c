"""From the catalog to the tables that capture takes, and the reasons why it can't take others."""

import hashlib
import shlex

from psycopg import sql

from rtdw_cli.sources.postgres import columns
from rtdw_cli.sources.postgres.catalog import DEFAULT, FULL, INDEX, Attribute, Relation, read_catalog
from rtdw_cli.sources.postgres.server import Connection, value
from rtdw_cli.sources.postgres.tables import Column, Copied, Formula, Storage, Table
from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.source import Problem
from rtdw_cli.stream.events import ForeignKey
from rtdw_cli.stream.shape import escape

LOGS_GENERATED_COLUMNS = 180_000  # from this version on, the stored ones


class Survey:
    """One look at the catalog."""

    def __init__(self, db: Connection, selection: Selection, publication: str) -> None:
        self._db, self._selection = db, selection
        self._catalog = read_catalog(db, publication)
        self.relations = {relation.root.oid: relation for relation in self._catalog.tables}
        self.tables: dict[int, Table] = {}
        self.obstacles: dict[int, Problem] = {}
        self._allowed = {
            oid: set(selection.columns_of(each.stream_name, _column_names(each), each.root.key))
            for oid, each in self.relations.items()
            if selection.has_table(each.stream_name) and each.attributes
        }
        for oid in self._allowed:
            if obstacle := self._obstacle(self.relations[oid]):
                self.obstacles[oid] = obstacle
            elif self._allowed[oid]:
                self.tables[oid] = self._table(self.relations[oid])

    def verify_selection(self) -> None:
        self._selection.verify({each.stream_name: _column_names(each) for each in self.relations.values()})

    def continues(self, old: Table) -> bool:
        """Whether a table can go on without a new snapshot."""
        table = self.tables[old.oid]
        added = list(table.storage.partitions.keys() - old.storage.partitions.keys())
        query = "SELECT array_agg(part) FROM unnest(%s::oid[]) AS part WHERE pg_relation_size(part) = 0"
        return table.continues(old, frozenset((added and value(self._db, query, added)) or ()))

    def key_casts(self, table: Table) -> dict[str, str]:
        casts = _casts(self.relations[table.oid])
        return {name: casts[name] for name in table.key}

    def _table(self, relation: Relation) -> Table:
        root = relation.root
        return Table(
            root.oid,
            relation.stream_name,
            root.sql_name,
            tuple(self._column(relation, attribute) for attribute in relation.attributes),
            root.key,
            Storage(
                root.file,
                _digest([attribute.version for attribute in relation.attributes]),
                {
                    part.oid: f"{part.file}{part.attached} {part.identity}"
                    for part in relation.leaves
                    if part is not root
                },
                relation.membership,
            ),
            self._references(relation),
            is_partitioned=root.kind == "p",
            logs_old_rows=all(part.identity == FULL for part in relation.leaves or [root]),
        )

    def _column(self, relation: Relation, attribute: Attribute) -> Column:
        formula = None
        if self._is_computed(attribute):
            casts = _casts(relation)
            formula = Formula(
                f"({attribute.expression})::{attribute.sql_type}",
                {name: casts[name] for name in relation.names(attribute.inputs)},
                {name: casts[name] for name in relation.root.key},
            )
        labels = self._labels(attribute.type_oid)
        return Column(
            attribute.name,
            attribute.type_oid,
            attribute.modifier,
            *self._type(attribute.type_oid, attribute.modifier),
            _digest(labels) if labels else "",
            formula,
            attribute.name in self._allowed[relation.root.oid],
        )

    def _is_computed(self, attribute: Attribute) -> bool:
        is_logged = attribute.generated == "s" and self._db.info.server_version >= LOGS_GENERATED_COLUMNS
        return bool(attribute.generated) and not is_logged

    def _type(self, oid: int, modifier: int) -> tuple[str, str]:
        type_ = self._catalog.types[oid]
        if type_.base:
            return self._type(type_.base, type_.modifier)
        if type_.element:
            return columns.array_type(*self._type(type_.element, modifier))
        return columns.scalar_type(type_.name, modifier, self._catalog.money_scale)

    def _labels(self, oid: int) -> list[str]:
        type_ = self._catalog.types[oid]
        inner = filter(None, [type_.base, type_.element, *type_.fields])
        return [
            *type_.labels,
            *map(str, type_.fields),
            *(label for each in inner for label in self._labels(each)),
        ]

    def _references(self, relation: Relation) -> tuple[ForeignKey, ...]:
        """The foreign keys that have both ends in the stream."""
        found = []
        for constraint in relation.references:
            if constraint.table in self._allowed:
                parent = self.relations[constraint.table]
                own, theirs = relation.names(constraint.numbers), parent.names(constraint.to)
                if {*own} <= self._allowed[relation.root.oid] and {*theirs} <= self._allowed[
                    constraint.table
                ]:
                    to = () if tuple(theirs) == parent.root.key else tuple(map(escape, theirs))
                    found.append(ForeignKey(tuple(map(escape, own)), parent.stream_name, to))
        return tuple(found)

    def _obstacle(self, relation: Relation) -> Problem | None:
        if not (found := self._identity_obstacle(relation) or self._access_obstacle(relation)):
            return None
        name = relation.stream_name
        return Problem(
            f"{name} {found.message}", f"{found.remedy}\nOr leave it out: --exclude {shlex.quote(name)}"
        )

    def _identity_obstacle(self, relation: Relation) -> Problem | None:
        key = set(relation.root.key)
        computed = {each.name for each in relation.attributes if self._is_computed(each)}
        if odd := [part.sql_name for part in relation.leaves if part.kind != "r" or not part.is_logged]:
            return Problem("has a partition whose changes are not logged.", f"Detach {', '.join(odd)}.")
        for each in relation.attributes:
            for part in relation.leaves if each.name in computed else ():
                if part.expressions.get(each.name, each.expression) != each.expression:
                    return Problem(
                        f"has a partition with its own expression for {each.name}, which the log leaves out.",
                        f"Give {part.sql_name} its parent's expression, or upgrade to PostgreSQL 18.",
                    )
        lacking = [
            part
            for part in relation.leaves
            if part.identity != FULL
            and not (
                part.identity in (DEFAULT, INDEX) and key and set(part.key) == key and not key & computed
            )
        ]
        if lacking:
            return Problem(
                "has no replica identity that tells its rows apart, so capturing it would make the "
                "application's updates and deletes fail.",
                "Give it a primary key that is not deferrable, or run:\n"
                + "\n".join(f"  ALTER TABLE {part.sql_name} REPLICA IDENTITY FULL;" for part in lacking),
            )
        is_full = any(part.identity == FULL for part in relation.leaves)
        if computed and is_full and self._db.info.server_version >= LOGS_GENERATED_COLUMNS:
            return Problem(
                "has a virtual column and REPLICA IDENTITY FULL, so capturing it would make the "
                "application's updates and deletes fail.",
                "Give it a primary key, and run:"
                f"\n  ALTER TABLE {relation.root.sql_name} REPLICA IDENTITY DEFAULT;",
            )
        return None

    def _access_obstacle(self, relation: Relation) -> Problem | None:
        role = quoted(self._db.info.user)
        if not relation.is_owned and relation.membership is None:
            return Problem(
                f"belongs to {relation.owner}, and only its owner can publish its changes.",
                f"Run:\n  GRANT {relation.owner} TO {role};",
            )
        if not relation.is_readable:
            return Problem(
                f"can't be read by {role}.",
                f"Run:\n  GRANT USAGE ON SCHEMA {quoted(relation.schema)} TO {role};"
                f"\n  GRANT SELECT ON {relation.root.sql_name} TO {role};",
            )
        if relation.hides_rows:
            return Problem(f"hides rows from {role}.", f"Run:\n  ALTER ROLE {role} BYPASSRLS;")
        return None


def quoted(name: str) -> str:
    return sql.Identifier(name).as_string()


def compare_key(operator: str, copied: Copied) -> str:
    """A condition on a row's key, against the last one that was copied."""
    last = (
        sql.Literal(text).as_string() + cast
        for text, cast in zip(copied.last, copied.casts.values(), strict=True)
    )
    return f"({', '.join(map(quoted, copied.casts))}) {operator} ({', '.join(last)})"


def _casts(relation: Relation) -> dict[str, str]:
    return {
        each.name: f"::{each.sql_type}" + (f" COLLATE {each.collation}" if each.collation else "")
        for each in relation.attributes
    }


def _column_names(relation: Relation) -> list[str]:
    return [attribute.name for attribute in relation.attributes]


def _digest(words: list[str]) -> str:
    return hashlib.blake2s("\0".join(words).encode(), digest_size=8).hexdigest()
