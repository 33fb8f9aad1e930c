"""Which tables refer to which, who writes each, and whose parents have yet to come."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, repeat
from typing import NamedTuple, Self

import numpy as np

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.flow.order.groups import Group, Piece
from rtdw_cli.flow.order.keys import SEPARATOR, Columns, Key
from rtdw_cli.flow.order.parents import Parents, Stored
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import Open, Schema
from rtdw_cli.stream.shape import Reference

_REFERENCE = re.compile(r"([^=]+)\.([^.=]+)=([^=]+?)(?:\.([^.=]+))?")
_NAMED_KEYS = 5


class Link(NamedTuple):
    child: str
    columns: Columns
    parent: str
    to: Columns  # empty for the parent's key

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _REFERENCE.fullmatch(text):
            columns, to = (tuple(re.findall(r"[^,]+", match[side] or "")) for side in (2, 4))
            if columns and len(to) in (0, len(columns)):
                return cls(match[1], columns, match[3], to)
        raise UsageError(
            f"--reference: {text!r} is not CHILD.COLUMNS=PARENT.COLUMNS, with as many on each side.",
            "For example: --reference orders.customer_id=customers.id",
        )


class Orphans(NamedTuple):
    link: Link
    keys: set[str]

    def __str__(self) -> str:
        shown = [key.replace(SEPARATOR, ",") for key in sorted(self.keys)[:_NAMED_KEYS]]
        more = f" and {len(self.keys) - len(shown):,} more" * (len(self.keys) > len(shown))
        child, columns, parent, _ = self.link
        return f"{child} with {','.join(columns)} {', '.join(map(repr, shown))}{more}, not found in {parent}"


class References:
    def __init__(self, given: list[Link], stored: Stored) -> None:
        self._given, self._stored = given, stored
        self._keys: dict[str, Columns] = {}
        self._foreign: dict[str, tuple[Reference, ...]] = {}
        self._writers: defaultdict[str, set[str]] = defaultdict(set)
        self._databases: dict[str, str] = {}  # by table
        self._parents: dict[tuple[str, Columns], Parents] = {}
        self._links: list[Link] | None = None
        self._used: set[tuple[str, Columns]] = set()  # children's columns that have held a value
        self._hopeful: set[str] = set()  # tables with a foreign key to one that no input has sent
        self._held: set[str] = set()  # tables of which an earlier run has sent a part

    def clock_offset(self, source: str) -> float:
        return self._stored.source(source).gauges.get("clock_offset", 0)

    def declare(self, schema: Schema) -> None:
        table = schema.table or ""
        self._recall(table)
        if schema.key is not None:
            self._keys[table] = schema.key
        if schema.references is not None:
            self._foreign[table] = schema.foreign_keys
        self._links = None

    def declare_held(self, source: str) -> list[str]:
        """Learn of the tables that an earlier run sent of a snapshot, which are not declared again."""
        shapes = self._stored.held_shapes(source)
        for table, shape in shapes.items():
            self._recall(table)
            self._keys[table], self._foreign[table] = shape.key, shape.references
        self._held.update(shapes)
        self._parents = {target: it for target, it in self._parents.items() if target[0] not in shapes}
        self._links = None
        return list(shapes)

    def note_writer(self, source: Open, tables: Iterable[str]) -> None:
        for table in tables:
            if source.source in self._writers[table]:
                continue
            self._recall(table)
            self._writers[table].add(source.source)
            self._links = None
            if (
                not source.files
                and (first := self._databases.setdefault(table, source.source)) != source.source
            ):
                raise Failure(
                    f"both {first} and {source.source} write {table}.",
                    "Rename one's table with rtdw-transform, or leave it out with --tables.",
                )

    def is_written_by(self, table: str, source: str) -> bool:
        return source in self._writers[table]

    def may_gain_parents(self, tables: set[str]) -> bool:
        return self.links is not None and not self._hopeful.isdisjoint(tables)

    @property
    def links(self) -> list[Link]:
        """Those given, and the foreign keys between sources. Within one, its own order is the truth."""
        if self._links is None:
            links, self._hopeful = list(self._given), set()
            for child, references in list(self._foreign.items()):
                for columns, parent, to in references if self._writers[child] else ():
                    self._recall(parent)
                    if self._writers[parent] - self._writers[child] and (to or self._keys[parent]):
                        links.append(Link(child, columns, parent, to))
                    elif not self._writers[parent]:
                        self._hopeful.add(child)
            self._links = list(dict.fromkeys(map(self._resolved, links)))
        return self._links

    def orphans(self, group: Group) -> Orphans | None:
        """The first rows whose parents are still to come."""
        for link in self.links:
            if link.child not in group.tables:
                continue
            # Each piece is parsed once, however often the group is tried again.
            done, keys = group.notes.get(link, (0, set()))
            while True:
                if keys and link.to:
                    keys = self._arrived(link).missing(keys)
                if keys and link.to and link.parent in group.tables:
                    for piece in group.pieces:
                        keys -= set(map(str, piece.keys(link.parent, link.to)))
                if keys or done == len(group.pieces):
                    break
                done, keys = done + 1, group.pieces[done].keys(link.child, link.columns)
                if keys:
                    self._used.add((link.child, link.columns))
            group.notes[link] = (done, keys)
            if keys:
                return Orphans(link, set(map(str, keys)))
        return None

    def before_orphans(self, count: int, keys: Callable[[str, Columns], tuple[Indices, list[Key]]]) -> int:
        """How many of some transactions can go before one lacks a parent.

        `keys` gives the keys that they write, but for nulls, with the turn of each, in that order.
        """
        for link in self.links:
            turns, wanted = keys(link.child, link.columns)
            if not wanted:
                continue
            self._used.add((link.child, link.columns))
            if link.to:
                births, parents = keys(link.parent, link.to)
                born = dict(zip(map(str, reversed(parents)), births[::-1].tolist(), strict=True))
                is_early = turns < np.fromiter(map(born.get, map(str, wanted), repeat(count)), np.int64)
                turns, wanted = turns[is_early], list(compress(wanted, is_early.tolist()))
                missing = self._arrived(link).missing(set(wanted))
                turns = turns[np.fromiter(map(missing.__contains__, map(str, wanted)), np.bool_)]
            count = int(turns.min(initial=count))
        return count

    def first_loss(self, piece: Piece) -> int:
        """The first line that deletes a parent, or else the one after the piece."""
        deletes = (piece.deletes(link.parent, link.to) for link in self.links if link.to)
        return min((lines[0] for lines in deletes if lines), default=piece.lines.stop)

    def pardon(self, group: Group, orphans: Orphans) -> None:
        """Wait for these no more, nor when their rows change again."""
        self._arrived(orphans.link).add(orphans.keys)
        group.notes[orphans.link] = (group.notes[orphans.link][0], set())

    def bereaved(self, group: Group) -> list[str]:
        """The tables that may lose a parent by the group's deletes."""
        children = []
        for _, _, parent, to in (link for link in self.links if link.parent in group.tables and link.to):
            if (note := (parent, to, len(group.pieces))) not in group.notes:
                group.notes[note] = any(piece.deletes(parent, to) for piece in group.pieces)
            children += [link.child for link in self.links if link.parent == parent and group.notes[note]]
        return children

    def note_passed(self, pieces: list[Piece]) -> None:
        for link in self.links:
            for piece in pieces:
                if link.parent in piece.tables and link.to:
                    self._arrived(link).add(piece.keys(link.parent, link.to))

    def doubts(self) -> Iterator[str]:
        """Of given references that have had no effect: misspelt, most likely."""
        for child, columns, _, _ in self._given:
            stored = self._stored.table(child)
            if not stored and not self._writers[child]:
                yield f"no table {child} has come"
            elif (child, columns) not in self._used and not (
                stored and stored.shape.columns.keys() >= {*columns}
            ):
                yield f"no row of {child} has had a {','.join(columns)}"

    def check_columns(self, schema: Schema) -> None:
        """A misspelt column would read as null in every row, and so hold back nothing."""
        for child, columns, parent, to in self._given:
            wanted = [*columns * (child == schema.table), *to * (parent == schema.table)]
            if schema.columns and (absent := [name for name in wanted if name not in schema.columns]):
                raise UsageError(
                    f"--reference: {schema.table} has no column {absent[0]}.",
                    f"Its columns: {', '.join(schema.columns)}",
                )

    def _arrived(self, link: Link) -> Parents:
        if (target := (link.parent, link.to)) not in self._parents:
            self._parents[target] = Parents(self._stored, *target, is_held=link.parent in self._held)
        return self._parents[target]

    def _resolved(self, link: Link) -> Link:
        self._recall(link.parent)
        to = link.to or self._keys[link.parent]
        if len(to) != len(link.columns) and (to or self._writers[link.parent]):
            raise UsageError(
                f"{link.parent} has no key that {link.child}.{','.join(link.columns)} could refer to.",
                f"Name the columns: --reference {link.child}.{','.join(link.columns)}={link.parent}.COLUMN",
            )
        return link._replace(to=to)

    def _recall(self, name: str) -> None:
        """A resumed stream need not declare its tables again."""
        if name in self._keys:
            return
        table = self._stored.table(name)
        self._keys[name] = table.shape.key if table else ()
        self._foreign[name] = table.references if table else ()
        if table and table.owner:
            self._writers[name].add(table.owner)
            self._databases[name] = table.owner
