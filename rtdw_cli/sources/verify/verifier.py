"""One verification.

A snapshot of the source goes into a scratch warehouse. A clone of the real one is brought to a position at or
past the snapshot's. Each row that has not changed in the clone since before the snapshot must then be equal.
"""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.sources.source import CaptureOptions, Problem, open_source
from rtdw_cli.sources.verify.comparing import differences
from rtdw_cli.sources.verify.looking import Command, Look, clone, look
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import HELD, SourceRecord
from rtdw_cli.warehouse.snapshot import Snapshot

_SILENCE_SECONDS = 4.0  # a follower sends heartbeats more often than this
_POLL_SECONDS = 0.05
_BATCH_ROWS = 10_000


@dataclass
class Verdict:
    """Tables go by their names in the warehouse."""

    tables: int = 0
    keys: Counter[str] = field(default_factory=Counter)  # how many differ
    misshapen: dict[str, Problem] = field(default_factory=dict)  # they lack a column, or are not there
    unsettled: dict[str, Problem] = field(default_factory=dict)  # they can't be judged just now
    note: str | None = None  # what was left out of the comparison
    to_resync: tuple[str, ...] = ()  # as `--resync` takes them

    @property
    def differs(self) -> bool:
        return bool(self.keys or self.misshapen)


class Verifier:
    def __init__(
        self, real: Warehouse, address: str, options: CaptureOptions, transform: Command | None, load: Command
    ) -> None:
        self._scheme = address.partition("://")[0].lower()
        if self._scheme == "kafka":
            raise UsageError("a topic has changes but no present to compare with, so --verify can't read it.")
        self._real, self._address = real, address
        self._options = replace(
            options, follow=False, resync=None, install_triggers=False, templates=None, is_look=True
        )
        self._transform, self._load = transform, load
        self._snapshot, self._clone = real.scratch / "source", real.scratch / "clone"
        self._db = connect(real.scratch / "spill")
        self._prefix = ""

    def verify(self) -> Verdict:
        verdict, has_moved = self._round()
        if verdict.differs and has_moved:
            # A table that was replaced meanwhile shows no trace of a row that changed and changed back.
            self._db.execute("ALTER TABLE found RENAME TO earlier")
            verdict, _ = self._round()
            self._db.execute("DELETE FROM found WHERE (name, key) NOT IN (SELECT (name, key) FROM earlier)")
            verdict.keys = self._counted()
        return verdict

    def lines(self) -> Iterator[str]:
        """The keys that differ, as NDJSON."""
        found = self._db.sql("""
            SELECT '{"table":' || to_json(name) || ',"key":' || key || ',"problem":"' || problem || '"'
                || if(problem = 'changed', ',"columns":' || to_json("columns"), '') || '}' FROM found
        """)
        for batch in found.to_arrow_reader(_BATCH_ROWS):
            yield from batch[0].to_pylist()

    def _round(self) -> tuple[Verdict, bool]:
        """Also tells whether the warehouse had changes to take in."""
        after = self._real.catalog.seq
        shutil.rmtree(self._snapshot, ignore_errors=True)
        # With no warehouse to go on from, capture takes a snapshot.
        # Another warehouse would send its whole log, unless asked for a copy.
        is_warehouse = self._scheme == "rtdw"
        nowhere, resync = self._real.scratch / "none", () if is_warehouse else None
        seen = self._look(replace(self._options, warehouse=nowhere, resync=resync), self._snapshot)
        is_astray = is_warehouse and bool(open_source(self._address, self._options).check())  # as if restored
        with Warehouse(self._snapshot) as scratch, scratch.snapshot() as source:
            taken = scratch.catalog.source(seen.source)
            stored = self._renew_clone(seen.source)
            self._prefix = stored.prefix
            verdict, upto = self._compare(source, after)
            if verdict.differs and not is_astray and not self._has_reached(stored, taken):
                unsettled = self._catch_up(seen, taken, verdict)
                verdict, upto = self._compare(source, after)
                for name in unsettled:
                    verdict.misshapen.pop(name, None)
                    verdict.unsettled[name] = Problem(
                        f"{name} was not compared, since all of it is waiting to be loaded.",
                        "Run the pipeline and verify again. Give both the same --tables and --columns.",
                    )
            differing = {name.removeprefix(self._prefix) for name in (*verdict.keys, *verdict.misshapen)}
            if not is_astray:
                verdict.to_resync = tuple(sorted(seen.replaced if self._transform else differing))
            return verdict, upto > after

    def _catch_up(self, seen: Look, taken: SourceRecord, so_far: Verdict) -> set[str]:
        """Bring the clone past the snapshot. Returns the doubted tables that this swapped or left out."""
        doubted = {*so_far.keys, *so_far.misshapen}
        while True:
            stored = self._real.catalog.source(taken.name)
            if (
                not self._has_reached(stored, taken)
                and time.time() - (stored.stored_at or 0) < _SILENCE_SECONDS
            ):
                time.sleep(_POLL_SECONDS)  # a follower may be at work
                continue
            stored = self._renew_clone(taken.name)
            if self._has_reached(stored, taken):
                return set()
            if self._real.catalog.entry(HELD, taken.name):
                raise TryAgain("a snapshot is still being loaded.", "Verify again when it is whole.")
            # Reading the changes of a table that was never loaded would add it to what the source publishes.
            absent = {name for name in doubted if not self._real.catalog.table(name)}
            unloaded = tuple(name for name in seen.replaced if self._prefix + name in absent)
            selection = replace(self._options.selection, exclude=self._options.selection.exclude + unloaded)
            try:
                waiting = self._look(replace(self._options, selection=selection), self._clone, self._prefix)
            except Failure:
                if self._real.catalog.source(taken.name).position == stored.position:
                    raise
                continue  # the pipeline ran meanwhile
            swapped = {self._prefix + name for name in waiting.replaced}
            is_renamed = self._transform and not all(map(self._real.catalog.table, swapped))
            return doubted if is_renamed else absent | (doubted & swapped)

    def _look(self, options: CaptureOptions, folder: Path, prefix: str = "") -> Look:
        load = [*self._load, f"--warehouse={folder}", f"--prefix={prefix}"]
        commands = [self._transform, load] if self._transform else [load]
        return look(open_source(self._address, options), commands, self._real.catalog, folder)

    def _renew_clone(self, source: str) -> SourceRecord:
        shutil.rmtree(self._clone, ignore_errors=True)
        clone(self._real, self._clone)
        with Warehouse(self._clone) as copy:
            return copy.catalog.source(source)

    def _compare(self, source: Snapshot, after: int) -> tuple[Verdict, int]:
        verdict = Verdict(len(source.tables))
        self._db.execute(
            'CREATE OR REPLACE TABLE found (name VARCHAR, key VARCHAR, problem VARCHAR, "columns" VARCHAR[])'
        )
        with Warehouse(self._clone) as copy, copy.snapshot() as held:
            for own, table in source.tables.items():
                name = self._prefix + own
                if name not in held.tables:
                    verdict.misshapen[name] = Problem(f"{name} is not in the warehouse.")
                elif lacking := table.shape.columns.keys() - held.tables[name].shape.columns.keys():
                    verdict.misshapen[name] = Problem(f"{name} lacks {', '.join(sorted(lacking))}.")
                else:
                    theirs = Era.all(self._db, table, source.files(own))[-1]
                    ours = Era.all(self._db, held.tables[name], held.files(name))[-1]
                    query = differences(theirs, ours, after, held.seq)
                    self._db.execute(f"INSERT INTO found SELECT ?, * FROM ({query})", [name])
            verdict.keys = self._counted()
            return verdict, held.seq

    def _counted(self) -> Counter[str]:
        return Counter(
            dict(self._db.execute("SELECT name, count(*) FROM found GROUP BY 1 ORDER BY 1").fetchall())
        )

    def _has_reached(self, stored: SourceRecord, taken: SourceRecord) -> bool:
        if ("poll" in stored.state) != bool(self._options.polling):
            how = "without" if self._options.polling else "with"
            raise UsageError(f"{stored.name} is captured {how} --poll, so verify it that way.")
        return self._rank(stored.position or "") >= self._rank(taken.position or "")

    def _rank(self, position: str) -> int:
        """Positions are opaque to the warehouse, but each source's are in an order."""
        if self._options.polling or self._scheme in ("sqlite", "rtdw"):
            return int(position.partition("-")[0])
        if self._scheme.startswith("postgres"):
            from rtdw_cli.sources.postgres import position as postgres

            return postgres.Position.parse(position).lsn
        from rtdw_cli.sources.mysql import position as mysql

        return mysql.Position.parse(position).place.rank
