"""What the models share: their options, and the table that they are made from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.records import StoredColumn, Table

THE_REST = "*"


class Model(ABC):
    """A recipe. Each option is also a flag of the model's command, and errors call it so."""

    required: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    historical: ClassVar[tuple[str, ...]] = ()  # the options whose columns show values of the past
    is_volatile = False

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.options = definition.options
        self.source = definition.sql.strip()
        known = (*self.required, *self.optional)
        if unknown := [name for name in self.options if name not in known]:
            raise UsageError(
                f"the model {definition.model} has no option {unknown[0]}.",
                f"Its options: {', '.join(known)}",
            )
        if missing := [name for name in self.required if not unlisted(self.options.get(name, ""))]:
            raise UsageError(f"the model {definition.model} needs --{missing[0]}.")

    @property
    def reads(self) -> Sequence[str]:
        return [self.source]

    @abstractmethod
    def compute(self, inputs: Inputs) -> Whole | Changes: ...

    def choose(self, inputs: Inputs, *options: str, rest: str | None = None) -> list[list[StoredColumn]]:
        """The columns that each option names, none of them twice, and none of the key.

        The others go to the option that is `*`, or else to `rest` if it was not given. A historical
        one also keeps those that were dropped in the model's lifetime, lest their past go with them.
        """
        table = inputs.table(self.source)
        free = [column for column in table.live_columns if column not in table.key_columns]
        chosen: dict[str, list[StoredColumn]] = {option: [] for option in options}
        starred = [option for option in options if self.options.get(option) == THE_REST]
        if len(starred) > 1:
            raise UsageError(f"--{starred[0]} and --{starred[1]} can't both be {THE_REST}.")
        for option in (option for option in options if option not in starred):
            for column in named_columns(table, self.options.get(option, ""), option):
                if column not in free:
                    fault = (
                        "is in the key, which is always kept"
                        if column in table.key_columns
                        else "comes twice"
                    )
                    raise UsageError(f"--{option}: {column.label} {fault}.")
                free.remove(column)
                chosen[option].append(column)
        if taker := starred[0] if starred else None if rest in self.options else rest:
            first = inputs.first_seq or inputs.seq
            dropped = [
                each for each in table.columns if each.dropped and each.dropped > max(first, each.added)
            ]
            chosen[taker] = [*free, *dropped] if taker in self.historical else free
        return list(chosen.values())


class Layout:
    """A model's columns. Its own keep their names, so a source's `valid_from` becomes `valid_from_2`."""

    def __init__(self, own: Iterable[str], columns: Sequence[StoredColumn]) -> None:
        self._taken = list(own)
        self._names = {column.id: self.claim(column.label) for column in columns}

    def claim(self, wanted: str) -> str:
        """A further name."""
        self._taken += distinct_names([wanted], self._taken)
        return self._taken[-1]

    def names(self, columns: Iterable[StoredColumn]) -> list[str]:
        return [self._names[column.id] for column in columns]

    def shown(self, columns: Sequence[StoredColumn], row: str = "") -> list[str]:
        """Fields that give aliased values their names in the mart."""
        pairs = zip(columns, self.names(columns), strict=True)
        return [f"{row}{column.alias} AS {identifier(name)}" for column, name in pairs]

    def aliased(self, columns: Sequence[StoredColumn]) -> list[str]:
        """Fields that read them back."""
        pairs = zip(columns, self.names(columns), strict=True)
        return [f"{identifier(name)} AS {column.alias}" for column, name in pairs]


def named_columns(table: Table, listed: str, option: str) -> list[StoredColumn]:
    by_label = {column.label.lower(): column for column in table.live_columns}
    names = unlisted(listed)
    if missing := [name for name in names if name.lower() not in by_label]:
        raise UsageError(
            f"--{option}: {table.label} has no column {missing[0]}.",
            f"Its columns: {', '.join(column.label for column in table.live_columns)}",
        )
    return [by_label[name.lower()] for name in names]


def split(text: str, separator: str) -> list[str]:
    """At each separator that is not in double quotes."""
    parts = re.findall(rf'(?:"[^"]*"|[^{separator}])+', text)
    return [part.strip() for part in parts if part.strip()]


def unlisted(text: str) -> list[str]:
    """Comma-separated names, quoted as in SQL where they must be."""
    return [
        name[1:-1].replace('""', '"') if re.fullmatch(r'(?s)".*"', name) else name
        for name in split(text, ",")
    ]


def listed(names: Iterable[str]) -> str:
    return ",".join(name if re.fullmatch(r"[\w.]+", name) else identifier(name) for name in names)


def select(*fields: str | Iterable[str]) -> str:
    return "SELECT " + ", ".join(
        each for field in fields for each in ([field] if isinstance(field, str) else field)
    )


def aliases(columns: Iterable[StoredColumn]) -> list[str]:
    return [column.alias for column in columns]
