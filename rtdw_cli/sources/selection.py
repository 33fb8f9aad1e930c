"""Which tables and columns to capture: `--tables`, `--exclude` and `--columns`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from rtdw_cli.errors import UsageError


@dataclass(frozen=True)
class Selection:
    """Names are as in the stream. They match in any case, and may have the shell's `*` and `?`."""

    tables: tuple[str, ...] | None = None  # None is all of them
    exclude: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # TABLE.COLUMN; a table that none of these names keeps all its columns

    def __post_init__(self) -> None:
        if self.tables == ():
            raise UsageError("--tables names no table.", "Leave it out to capture every table.")
        for entry in self.columns:
            if "." not in entry:
                raise UsageError(
                    f"--columns: {entry!r} does not name its table.", "Write it as in orders.id,orders.total."
                )

    def has_table(self, table: str) -> bool:
        wanted = self.tables is None or any(matches(table, pattern) for pattern in self.tables)
        return wanted and not any(matches(table, pattern) for pattern in self.exclude)

    def columns_of(self, table: str, columns: Sequence[str], key: Collection[str] = ()) -> list[str]:
        """The columns of a table that may leave the source, in their order. The key must be among them."""
        patterns = [pattern for entry in self.columns for pattern in _column_patterns(entry, table)]
        if not patterns:
            return list(columns)
        allowed = [name for name in columns if any(matches(name, pattern) for pattern in patterns)]
        if missing := [f"{table}.{name}" for name in key if name not in allowed]:
            raise UsageError(
                f"--columns leaves out the key of {table}, which tells its rows apart.",
                f"Add {','.join(missing)} to --columns.",
            )
        return allowed

    def verify(self, found: Mapping[str, Sequence[str]]) -> None:
        """Refuse a name that matches nothing among all of the source's tables and their columns."""
        matching_tables("--tables", self.tables or (), found)
        matching_tables("--exclude", self.exclude, found)
        for entry in self.columns:
            if not any(
                matches(column, pattern)
                for table, columns in found.items()
                for pattern in _column_patterns(entry, table)
                for column in columns
            ):
                known = [f"{table}.{column}" for table, columns in found.items() for column in columns]
                raise _no_match("--columns", "column", entry, known)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))


def matching_tables(option: str, patterns: Iterable[str], tables: Collection[str]) -> set[str]:
    """The tables that an option names. A name that matches none is an error."""
    named: set[str] = set()
    for pattern in patterns:
        if not (found := {table for table in tables if matches(table, pattern)}):
            raise _no_match(option, "table", pattern, tables)
        named |= found
    return named


def _column_patterns(entry: str, table: str) -> list[str]:
    """What an entry of `--columns` allows of a table. Either name may itself hold a dot."""
    dots = [place for place, character in enumerate(entry) if character == "."]
    return [entry[dot + 1 :] for dot in dots if matches(table, entry[:dot])]


def _no_match(option: str, kind: str, name: str, known: Iterable[str]) -> UsageError:
    close = get_close_matches(name, known, n=1)
    return UsageError(
        f"{option}: there is no {kind} {name!r} to capture.", f"Did you mean {close[0]}?" if close else None
    )
