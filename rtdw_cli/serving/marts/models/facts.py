"""Facts, each with the surrogate keys of its dimensions as they were at its own time."""

from collections.abc import Sequence
from typing import NamedTuple

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.definition import PREFIX, Definition
from rtdw_cli.serving.marts.models.dimension import read_dimension, surrogate_of
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, aliases, named_columns, select, split, unlisted
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.records import StoredColumn, Table


class Join(NamedTuple):
    dimension: str
    columns: str  # of the facts, listed

    @classmethod
    def parse(cls, text: str) -> "Join":
        dimension, _, columns = (part.strip() for part in text.partition("="))
        if not (dimension and unlisted(columns)):
            raise UsageError(
                f"--dimension {text!r} does not say which columns refer to it.",
                "Give it as MART=COLUMN, such as --dimension customer=customer_id",
            )
        return cls(dimension.removeprefix(PREFIX), columns)


class Facts(Model):
    required = ("time", "dimension")
    optional = ("columns",)

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._joins = [Join.parse(text) for text in split(self.options["dimension"], ";")]

    @property
    def reads(self) -> Sequence[str]:
        return [self.source, *dict.fromkeys(PREFIX + join.dimension for join in self._joins)]

    def compute(self, inputs: Inputs) -> Whole | Changes:
        table = inputs.table(self.source)
        [kept] = self.choose(inputs, "columns", rest="columns")
        time = self._time(table)
        references = [named_columns(table, join.columns, "dimension") for join in self._joins]
        wanted = (*table.key_columns, time, *kept, *(column for each in references for column in each))
        columns = [column for column in table.live_columns if column in wanted]
        # A dimension that plays two roles, as buyer and as seller, gives each key its column's name.
        dimensions = [join.dimension.lower() for join in self._joins]
        names = distinct_names(
            surrogate_of(join.dimension if dimensions.count(join.dimension.lower()) == 1 else first.label)
            for join, (first, *_) in zip(self._joins, references, strict=True)
        )
        layout, keys, joins = Layout(names, columns), {}, ""
        for number, (join, referring, name) in enumerate(zip(self._joins, references, names, strict=True)):
            match = f"dimension{number}"
            keys[identifier(name)] = f"if({match}._until <= fact.{time.alias}, NULL, {match}._key)"
            joins += _join(inputs, join.dimension, match, referring, time)
        found = [f"{value} AS {name}" for name, value in keys.items()]

        if inputs.since is None or not table.key_columns or table.is_derived:
            present = select(f"{identifier(column.label)} AS {column.alias}" for column in columns)
            rows = f"({present} FROM main.{identifier(table.label)})"
            fields = select(layout.shown(columns, "fact."), found)
            return Whole(f"{fields} FROM {rows} AS fact {joins}", tuple(layout.names(table.key_columns)))

        # The facts that have changed, and those whose keys have. Finding the latter reads few columns.
        history = History(inputs, self.source)
        events = history.events([column for column in columns if column not in history.key], inputs.since)
        held = {f"_held{place}": name for place, name in enumerate(keys)}
        fields = select(aliases(columns), (f"NULL::BIGINT AS {each}" for each in held), "true AS _is_new")
        facts = f'{fields} FROM "last events" WHERE NOT _gone'
        if inputs.has_new_marts:
            earlier = f"{select(layout.aliased(columns), held.values(), 'false')} FROM {inputs.previous}"
            facts += f' UNION ALL FROM ({earlier}) ANTI JOIN "last events" USING ({history.keys})'
        moved = " OR ".join(f"{each} IS DISTINCT FROM {keys[name]}" for each, name in held.items())
        rekeyed = select(history.keys, (f"{keys[name]} AS {each}" for each, name in held.items()))
        inputs.connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE "last events" AS
            FROM {events} QUALIFY lead(_ord) OVER {history.in_order} IS NULL;
            CREATE OR REPLACE TEMP TABLE "new keys" AS
            {rekeyed} FROM ({facts}) AS fact {joins} WHERE _is_new OR {moved}
        """)
        fields = select(layout.shown(columns), (f"new.{each} AS {name}" for each, name in held.items()))
        return Changes(
            f'{fields} FROM ({facts}) JOIN "new keys" AS new USING ({history.keys})',
            f'{select(layout.shown(history.key))} FROM "last events" WHERE _gone',
        )

    def _time(self, table: Table) -> StoredColumn:
        named = named_columns(table, self.options["time"], "time")
        times = [
            each for each in table.live_columns if each.type == "date" or each.type.startswith("timestamp")
        ]
        if len(named) != 1 or named[0] not in times:
            raise UsageError(
                f"--time needs one column of dates or times, which {self.options['time']} is not.",
                f"Those of {table.label}: {', '.join(each.label for each in times) or 'none'}",
            )
        return named[0]


def _join(
    inputs: Inputs, name: str, match: str, referring: Sequence[StoredColumn], time: StoredColumn
) -> str:
    """A join that finds each fact's row of the dimension: its `_key`, and `_until` when it was valid."""
    table = inputs.table(PREFIX + name)
    natural, has_spans = read_dimension(table, name)
    if len(natural) != len(referring):
        raise UsageError(
            f"--dimension {name}: name one column for each of its key's, which are {', '.join(natural)}."
        )
    held = {column.label: column.type for column in table.live_columns}
    equal = []
    for place, (label, column) in enumerate(zip(natural, referring, strict=True)):
        own, other = f"fact.{column.alias}", f"{match}._natural{place}"
        if types.TEXT in (held[label], types.stored_as(column.type)):
            own, other = f"CAST({own} AS VARCHAR)", f"CAST({other} AS VARCHAR)"
        elif not _is_comparable(held[label], column.type):
            raise UsageError(
                f"--dimension {name}: {column.label} is {column.type}, but its {label} is {held[label]}."
            )
        equal.append(f"{own} = {other}")
    fields = select(
        f"{identifier(table.live_columns[0].label)} AS _key",
        [f"{identifier(label)} AS _natural{place}" for place, label in enumerate(natural)],
    )
    rows, on = f"main.{identifier(table.label)}", " AND ".join(equal)
    if not has_spans:
        return f" LEFT JOIN ({fields}, NULL AS _until FROM {rows}) AS {match} ON {on}"
    # History begins at the first snapshot, and older facts belong to the earliest row that is known.
    is_first = (
        f"row_number() OVER (PARTITION BY {', '.join(map(identifier, natural))} ORDER BY valid_from) = 1"
    )
    return f"""
        ASOF LEFT JOIN (
            {fields}, if({is_first}, '-infinity', valid_from) AS _from, valid_to AS _until
            FROM {rows} WHERE valid_to IS DISTINCT FROM valid_from
        ) AS {match} ON {on} AND CAST(fact.{time.alias} AS TIMESTAMPTZ) >= {match}._from
    """


def _is_comparable(one: str, other: str) -> bool:
    return one == other or all(map(types.is_number, (one, other))) or {one, other} <= {*types.MOMENTS}
