"""Noticing a rule whose table does not exist, before the table that it meant passes untouched."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import UsageError
from rtdw_cli.flow.transform.rules import STDIN, Rule
from rtdw_cli.stream.events import Open

_LISTED_TABLES = 10


class Attendance:
    def __init__(self, rules: list[Rule], declared_columns: Iterable[str]) -> None:
        """A table is taken to exist if --type names one of its columns."""
        promised = {column.rpartition(".")[0].lower() for column in declared_columns}
        self._awaited = [rule for rule in rules if rule.table.lower() not in promised]
        self._rule_count = len(rules)
        self._passed: list[str] = []
        self._uncommitted: set[str] = set()  # the sources that may have more tables to declare
        self._lists_its_tables: bool | None = None  # None before any open line

    @property
    def is_in_doubt(self) -> bool:
        """Whether a commit might yet be refused."""
        return bool(self._awaited and self._lists_its_tables)

    @property
    def is_wary(self) -> bool:
        """Whether only its columns can show that a passing table is one that a rule should have hidden."""
        return not self._lists_its_tables and any(rule.may_hide for rule in self._awaited)

    def came(self, label: str | None) -> None:
        self._awaited = [rule for rule in self._awaited if rule.table.lower() != label]

    def opened(self, line: Open) -> None:
        """A database's first transaction has all its tables. Later only its warehouse knows them.

        Every stream of rtdw-tail begins with all of its tables. One of files may bring more at any time.
        """
        stored = _stored_tables(line) if self._awaited else None
        if stored:
            self._awaited = [
                rule for rule in self._awaited if stored.isdisjoint({rule.table.lower(), rule.output.lower()})
            ]
        lists_its_tables = is_from_tail(line) or (
            not line.files and (line.after is None or stored is not None)
        )
        self._lists_its_tables = lists_its_tables and self._lists_its_tables is not False
        self._uncommitted.add(line.source)

    def resumed(self) -> None:
        """A snapshot is held only when no table is awaited, so they all came in its earlier part."""
        self._awaited = []

    def passes(self, name: str) -> None:
        self._passed.append(name)
        for rule in self._awaited:
            if rule.table.lower() == STDIN:
                raise rule.refusal(
                    f"stdin is the rows with no _table, so {name} would pass unchanged.",
                    f"Did you mean {name}?\nIf such rows are to come, add a rule for it: FROM {name}",
                )
            if _is_slip(rule.table.lower(), name.lower()):
                raise _refusal(rule, f"no {rule.table} has come, and {name}", f"Did you mean {name}?")

    def rows_pass(self, name: str, lines: pa.StringArray) -> None:
        """Refuse rows that a rule would fit, if its own table has not come."""

        def have(column: str) -> bool:
            spellings = {json.dumps(column, ensure_ascii=each) for each in (True, False)}
            pattern = "|".join(rf"\Q{each}\E\s*:" for each in spellings)
            found = pc.match_substring_regex(lines.view(pa.binary()), pattern, ignore_case=True)
            return bool(pc.any(found).as_py())

        for rule in (each for each in self._awaited if each.may_hide):
            shown = sorted(filter(have, rule.secret_columns))
            # One column, such as id, is in too many tables to tell anything.
            if not shown and len(rule.named_columns) > 1 and all(map(have, rule.named_columns)):
                shown = sorted(rule.named_columns)
            if shown:
                reason = f"no {rule.table} has come, and {name}, which has {', '.join(shown)},"
                raise _refusal(rule, reason, f"Did you mean {name}?")

    def committed(self, sources: Iterable[str]) -> None:
        """Called before the commits are passed on, so that a refusal leaves nothing stored."""
        if not self.is_in_doubt:
            return
        self._uncommitted.difference_update(sources)
        if self._passed and not self._uncommitted:
            rule = self._awaited[0]
            raise _refusal(
                rule, f"the source has no table {rule.table}, and {self._listed}", "Check the name."
            )

    def warnings(self) -> list[str]:
        """Other input never says that it has shown all its tables."""
        if self._passed and len(self._awaited) == self._rule_count:
            return [f"no rule's table came; {self._listed} passed unchanged."]
        return []

    @property
    def _listed(self) -> str:
        return ", ".join(self._passed[:_LISTED_TABLES] + ["…"] * (len(self._passed) > _LISTED_TABLES))


def is_from_tail(line: Open) -> bool:
    return line.source.startswith("tail-") and line.token is None


def _refusal(rule: Rule, reason: str, hint: str) -> UsageError:
    return rule.refusal(
        f"{reason} would pass unchanged.",
        f"{hint}\nIf {rule.table} is right, declare one of its columns: --type {rule.table}.COLUMN=TYPE",
    )


def _is_slip(written: str, real: str) -> bool:
    """Whether names differ by a slip or a schema, and not as log_1 does from log_2."""
    if re.sub(r"\d+", "0", written) == re.sub(r"\d+", "0", real):
        return False
    return bool(difflib.get_close_matches(written.rpartition(".")[2], [real.rpartition(".")[2]], cutoff=0.8))


def _stored_tables(line: Open) -> set[str] | None:
    """Those of the warehouse that a stream goes on into, if it is on this machine."""
    if line.after is None or line.warehouse is None:
        return None
    from rtdw_cli.warehouse.catalog import Catalog
    from rtdw_cli.warehouse.folder import Warehouse

    if not Catalog.exists(Path(line.warehouse)):
        return None
    with Warehouse.open(Path(line.warehouse)) as warehouse:
        catalog = warehouse.catalog
        if catalog.id != line.warehouse_id:
            return None
        prefix = catalog.source(line.source).prefix
        return {name.removeprefix(prefix).lower() for name in catalog.labels() if name.startswith(prefix)}
