"""A data vault's tables: hubs of keys, links between them, and satellites of what describes them."""

from collections.abc import Sequence

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, aliases, named_columns, select, split, unlisted
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier, literal, union
from rtdw_cli.stream import types
from rtdw_cli.warehouse.records import StoredColumn, Table

_STAMPS = ("loaded_at", "record_source")


class Hub(Model):
    """Each key that the table has had, or that another has referred to."""

    optional = ("referrers",)  # TABLE=COLUMN,COLUMN; TABLE=…

    @property
    def reads(self) -> Sequence[str]:
        return list(dict.fromkeys([self.source, *(label for label, _ in self._referrers())]))

    def compute(self, inputs: Inputs) -> Whole | Changes:
        own = History(inputs, self.source)
        hash_name = _hash_name(own.table)
        layout = Layout([hash_name, *_STAMPS], own.key)
        sightings = [_sightings(inputs, own, [], self._fields(own.key, own.key))]
        for label, listed in self._referrers():
            other = History(inputs, label)
            columns = _referring(other.table, listed, own.table, "referrers")
            sightings.append(_sightings(inputs, other, columns, self._fields(columns, own.key)))
        fields = select(f"_hash AS {identifier(hash_name)}", layout.shown(own.key), _STAMPS)
        return _first_sightings(inputs, fields, union(sightings), hash_name)

    def _referrers(self) -> list[tuple[str, str]]:
        pairs = [split(each, "=") for each in split(self.options.get("referrers", ""), ";")]
        if any(len(pair) != 2 for pair in pairs):
            raise UsageError("give a hub's referrers as TABLE=COLUMN, with ; between them.")
        return [(unlisted(table)[0], columns) for table, columns in pairs]

    @staticmethod
    def _fields(columns: Sequence[StoredColumn], key: Sequence[StoredColumn]) -> list[str]:
        values = [
            f"TRY_CAST({column.alias} AS {types.TEXT if wanted.type == types.UNKNOWN else wanted.type})"
            for column, wanted in zip(columns, key, strict=True)
        ]
        named = (f"{value} AS {name}" for value, name in zip(values, aliases(key), strict=True))
        return [f"{_hash(columns)} AS _hash", *named]


class Link(Model):
    """Each pair of keys that a reference has ever joined."""

    required = ("columns", "to")

    @property
    def reads(self) -> Sequence[str]:
        return list(dict.fromkeys([self.source, self.options["to"]]))

    def compute(self, inputs: Inputs) -> Whole | Changes:
        child, parent = History(inputs, self.source), inputs.table(self.options["to"])
        columns = _referring(child.table, self.options["columns"], parent, "columns")
        layout = Layout(["link_hk", *_STAMPS], [])
        child_name = layout.claim(_hash_name(child.table))
        parent_name = layout.claim("parent_" * (parent.name == child.table.name) + _hash_name(parent))
        hashes = [
            f"{_hash([*child.key, *columns])} AS _hash",
            f"{_hash(child.key)} AS _child",
            f"{_hash(columns)} AS _parent",
        ]
        fields = select(
            f"_hash AS link_hk, _child AS {identifier(child_name)}, _parent AS {identifier(parent_name)}",
            _STAMPS,
        )
        return _first_sightings(inputs, fields, f"({_sightings(inputs, child, columns, hashes)})", "link_hk")


class Satellite(Model):
    """A row for each change to a key's other columns, and for each delete. No row is ever altered."""

    optional = historical = ("columns",)

    def compute(self, inputs: Inputs) -> Whole | Changes:
        history = History(inputs, self.source)
        [columns] = self.choose(inputs, "columns", rest="columns")
        hash_name = _hash_name(history.table)
        layout = Layout([hash_name, "version", *_STAMPS, "is_deleted"], [*history.key, *columns])
        fields = select(
            f"{_hash(history.key)} AS {identifier(hash_name)}, _ord + _gone::INT AS version",
            f"_ts AS loaded_at, {literal(history.table.label)} AS record_source, _gone AS is_deleted",
            layout.shown([*history.key, *columns]),
        )
        events = history.lasting(history.events(columns, inputs.since or 0))
        if inputs.since is None:
            return Whole(f"{fields} FROM {history.turns(events, columns)}", (hash_name, "version"))
        new, old = history.touched(events, layout)
        stamps = "version - is_deleted::INT AS _ord, is_deleted AS _gone"
        both = f"""(
            {select(layout.aliased([*history.key, *columns]), stamps)} FROM {old} UNION ALL BY NAME FROM {new}
        )"""
        return Changes(f"{fields} FROM {history.turns(both, columns)} WHERE _seq IS NOT NULL")


def _referring(table: Table, listed: str, parent: Table, option: str) -> list[StoredColumn]:
    columns = named_columns(table, listed, option)
    if len(columns) != len(parent.key_columns):
        raise UsageError(
            f"{table.label}'s {listed} does not match the key of {parent.label}.",
            "If a key has changed, define the vault again with --replace.",
        )
    return columns


def _sightings(inputs: Inputs, history: History, columns: Sequence[StoredColumn], fields: list[str]) -> str:
    """The fields for each new version in which none of the columns is null."""
    versions = history.versions([each for each in columns if each not in history.key], inputs.since or 0)
    stamps = f"_seq, _ord, _ts AS loaded_at, {literal(history.table.label)} AS record_source"
    complete = " AND ".join(f"{name} IS NOT NULL" for name in aliases(columns)) or "true"
    return f"{select(fields, stamps)} FROM {versions} WHERE {complete}"


def _first_sightings(inputs: Inputs, fields: str, sightings: str, key: str) -> Whole | Changes:
    first = (
        f"{fields} FROM {sightings} QUALIFY row_number() OVER (PARTITION BY _hash ORDER BY _seq, _ord) = 1"
    )
    if inputs.since is None:
        return Whole(first, (key,))
    return Changes(f"FROM ({first}) ANTI JOIN {inputs.previous} USING ({identifier(key)})")


def _hash_name(table: Table) -> str:
    return f"{table.label.replace('.', '_')}_hk"


def _hash(columns: Sequence[StoredColumn]) -> str:
    """The MD5 of the values as text, with | between them."""
    return "md5(" + " || '|' || ".join(map(_text, columns)) + ")"


def _text(column: StoredColumn) -> str:
    """The same in any zone, and for a number in any type."""
    value = f"timezone('UTC', {column.alias})" if column.type == "timestamptz" else column.alias
    text = f"CAST({value} AS VARCHAR)"
    if column.type in types.INTEGERS:
        return text
    if types.is_number(column.type):
        return rf"regexp_replace({text}, '(\.\d*[1-9])0+$|\.0+$', '\1')"
    return rf"replace(replace({text}, '\', '\\'), '|', '\|')"
