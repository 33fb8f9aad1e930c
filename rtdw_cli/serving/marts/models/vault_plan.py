"""Which hubs, links and satellites the captured keys and references call for."""

import hashlib
import re

from msgspec.structs import replace

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.serving.marts.models.model import THE_REST, listed, unlisted
from rtdw_cli.stream.shape import Reference, distinct_names
from rtdw_cli.warehouse.missing import no_table
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot

VAULT = "vault"
_LONGEST_NAME = 47  # which leaves room to tell two apart


class VaultPlan:
    def __init__(self, vault: Definition, snapshot: Snapshot) -> None:
        if vault.options or vault.sort or vault.partition:
            raise UsageError("a vault takes no options, only its tables.")
        self._vault = vault
        self.definitions: list[Definition] = []
        self.left_out: list[str] = []  # each with its reason
        self._tables = self._choose(snapshot)
        links = [
            (child, *link)
            for child in self._tables
            for reference in child.references
            if (link := self._resolve(child, reference))
        ]
        for table in self._tables:
            referrers = [
                f"{listed([child.label])}={columns}" for child, parent, columns in links if parent is table
            ]
            self._define("hub", f"hub_{table.label}", table, referrers="; ".join(referrers))
            self._define("satellite", f"sat_{table.label}", table)
        for child, parent, columns in links:
            has_roles = sum(link[0] is child and link[1] is parent for link in links) > 1
            name = f"link_{child.label}_{columns if has_roles else parent.label}"
            self._define("link", name, child, columns=columns, to=parent.label)

    def _choose(self, snapshot: Snapshot) -> list[Table]:
        loaded = {
            table.label.lower(): table
            for table in sorted(snapshot.tables.values(), key=lambda table: table.id)
            if table.is_loaded
        }
        if self._vault.sql.strip() == THE_REST:
            self.left_out += [
                f"{each.label}, which has no key" for each in loaded.values() if not each.key_columns
            ]
            if keyed := [table for table in loaded.values() if table.key_columns]:
                return keyed
            raise Failure("a vault is made from tables with keys, and there is none yet.")
        named = unlisted(self._vault.sql)
        if missing := [label for label in named if label.lower() not in loaded]:
            raise no_table(missing[0], (table.label for table in loaded.values()))
        return [table for label, table in loaded.items() if label in map(str.lower, named)]

    def _resolve(self, child: Table, reference: Reference) -> tuple[Table, str] | None:
        """The parent, and the child's columns in the order of its key."""
        shown = f"the link from {child.label} ({', '.join(reference.columns)}) to {reference.table}"
        # A reference has the source's name for a table, without the prefix that both were loaded under.
        parents = [
            table
            for table in self._tables
            if table.name.endswith(reference.table)
            and child.name.startswith(table.name.removesuffix(reference.table))
        ]
        if not parents:
            self.left_out.append(f"{shown}, which is not in the vault")
            return None
        parent = min(parents, key=lambda table: (table.owner != child.owner, len(table.name)))
        key = [column.name for column in parent.key_columns]
        labels = {column.name: column.label for column in child.live_columns}
        to = list(reference.to or key)
        if sorted(to) != sorted(key) or len(key) != len(reference.columns):
            self.left_out.append(f"{shown}, since it does not refer to that table's key")
        elif not set(reference.columns) <= labels.keys():
            self.left_out.append(f"{shown}, whose columns were not loaded")
        else:
            return parent, listed(labels[reference.columns[to.index(name)]] for name in key)
        return None

    def _define(self, model: str, name: str, table: Table, **options: str) -> None:
        name = re.sub(r"[^A-Za-z0-9_]", "_", f"{self._vault.name}_{name}")
        if len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        [name] = distinct_names([name], (each.name for each in self.definitions))
        given = {option: value for option, value in options.items() if value}
        self.definitions.append(replace(self._vault, name=name, sql=table.label, model=model, options=given))
