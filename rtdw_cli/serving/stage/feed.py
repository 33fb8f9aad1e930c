"""A feed: the cycles of one folder, each issued once.

A cycle is drafted, then recorded in the catalog, then published. The record is the commit point: a run that
is killed before it has issued nothing, and one that is killed after it leaves the rest to the next run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rtdw_cli.durable import sync
from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.stage.drafting import draft
from rtdw_cli.serving.stage.ledger import REMEMBERED_CYCLES, Cycle, Ledger, StagedFile, digest
from rtdw_cli.serving.stage.outbox import Outbox, file_name, manifest_name
from rtdw_cli.serving.stage.settings import Settings
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.missing import no_table
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import mentioned_in


@dataclass(frozen=True)
class Policy:
    start: str | None = None  # of a new feed: start, now or a _seq
    empty: bool = False  # issue cycles that have no rows
    keep: int | None = None
    awaits_tables: bool = False  # a named table may be still to come


class StagingFeed:
    def __init__(
        self, warehouse: Warehouse, folder: Path, name: str, settings: Settings, policy: Policy
    ) -> None:
        self.warehouse = warehouse
        self.settings = settings
        self.ledger = Ledger(warehouse, name)
        self.issued = self.rows = 0
        self._policy = policy
        self._outbox = Outbox(folder, warehouse.catalog.id + name)

    @property
    def summary(self) -> str:
        last = self.ledger.progress.cycles
        cycles = f"cycle {last}" if self.issued == 1 else f"{self.issued:,} cycles, up to {last}"
        return f"Staged {self.rows:,} rows in {cycles}." if self.issued else "Nothing new to stage."

    def tables(self) -> list[Table]:
        """The tables that it stages, or that its query may read."""
        catalog, settings = self.warehouse.catalog, self.settings
        labels = catalog.labels()
        if settings.query:
            from rtdw_cli.incremental.aggregates.reading import tables_behind

            mentioned, behind = mentioned_in(settings.query), tables_behind(self.warehouse, settings.query)
            names = [name for name, label in labels.items() if mentioned(name, label) or name in behind]
        elif named := self._named():
            if self.missing and not self._policy.awaits_tables:
                raise no_table(self.missing[0], labels.values())
            names = list(dict.fromkeys(filter(None, named.values())))
        else:
            return [table for table in catalog.tables() if table.is_loaded]
        return list(filter(None, map(catalog.table, names)))

    @property
    def missing(self) -> list[str]:
        """The tables that were asked for and don't exist."""
        return [] if self.settings.query else [asked for asked, name in self._named().items() if not name]

    def _named(self) -> dict[str, str | None]:
        """For each table that the command or else its layout asks for, its name in the stream."""
        labels, layout = self.warehouse.catalog.labels(), self.settings.layout
        known = {name: name for name in labels} | {label: name for name, label in labels.items()}
        asked = self.settings.tables or (() if layout.fields else layout.tables)
        return {each: known.get(each) for each in asked}

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the feed, having finished whatever a killed run left."""
        with self.ledger.locked():
            self.ledger.refuse_if_restored()
            try:
                self._recover()
                yield
            finally:
                self.ledger.refresh()
                if not self.ledger.progress.unpublished:
                    self._outbox.discard_drafts()

    def begin(self) -> None:
        """Check what can be checked before the first cycle is due, and place a new feed's cursor."""
        self.tables()
        self._outbox.folder.mkdir(parents=True, exist_ok=True)
        with self.turn():
            if self.ledger.is_new and self._policy.start not in (None, "start"):
                start = self.ledger.progress.start = self.ledger.progress.upto = self._starting_seq()
                self.ledger.save(start)

    def cut(self, upto: int, now: float) -> None:
        """In a turn, issue the cycle that ends at a `_seq`, unless it is empty and those are not wanted."""
        progress, settings = self.ledger.progress, self.settings
        cycle = self._plan(upto, now)
        is_wanted = self._policy.empty or (settings.mode == "full" and bool(cycle.files))
        may_have_rows = bool(settings.query and upto > progress.upto) or any(
            table.last_seq > progress.reached.get(table.label, progress.start) for table in self.tables()
        )
        rows = draft(self.warehouse, self._outbox, settings, cycle) if is_wanted or may_have_rows else 0
        progress.looked_at = now
        if not rows and not is_wanted:
            self.ledger.save(upto)
            return
        self._refuse_to_overwrite(cycle)
        progress.cycles, progress.upto = cycle.number, upto
        progress.reached |= {file.table: upto for file in cycle.files}
        self._issue(cycle, _names(cycle), upto)
        self.issued += 1
        self.rows += rows

    def resync(self, number: int, now: float) -> None:
        """Issue this feed's tables whole as cycle `number`, whatever cycles were lost in a restore."""
        self._outbox.folder.mkdir(parents=True, exist_ok=True)
        with self.ledger.locked():
            progress = self.ledger.progress
            if number <= (last := max(progress.cycles, *self._outbox.cycles(), 0)):
                raise UsageError(f"--resync {number}: cycle {last} has been issued, so give a higher number.")
            progress.cycles, progress.unpublished = number - 1, []
            self.cut(self.warehouse.catalog.seq, now)
            self._outbox.discard_drafts()

    def reissue(self, number: int) -> list[str]:
        """Issue a cycle again, with the settings that it had. Return the files that now differ."""
        with self.turn():
            cycle, last = self.ledger.cycle(number), self.ledger.progress.cycles
            if cycle is None:
                known = f"Its cycles are {max(last - REMEMBERED_CYCLES, 0) + 1} to {last}."
                raise UsageError(
                    f"{self.ledger.name} has no cycle {number}.", known if last else "It has none yet."
                )
            changed = self._redraft(cycle)
            self._outbox.remove([manifest_name(number)])  # it must never describe other files than are there
            self._issue(cycle, _names(cycle), self.ledger.seq)
            return changed

    def prune(self) -> None:
        """In a turn, remove the files of all but the last cycles."""
        if self._policy.keep is None:
            return
        for number in sorted(self._outbox.cycles()):
            if number <= self.ledger.progress.cycles - self._policy.keep and (
                cycle := self.ledger.cycle(number)
            ):
                self._outbox.remove(reversed(_names(cycle)))

    def _plan(self, upto: int, now: float) -> Cycle:
        progress, settings = self.ledger.progress, self.settings
        number = progress.cycles + 1
        labels = [settings.query_name] if settings.query else [table.label for table in self.tables()]
        files = [
            StagedFile(
                file_name(label, number, settings.format), label, progress.reached.get(label, progress.start)
            )
            for label in labels
        ]
        last = self.ledger.cycle(progress.cycles)
        if (
            settings.query
            and settings.mode == "net"
            and last
            and self.ledger.settings(last).query != settings.query
        ):
            raise UsageError(
                f"cycle {last.number} had another --query, so this one's net changes would not apply to it.",
                "Stage one cycle with --mode full first, or use another folder.",
            )
        created = datetime.fromtimestamp(int(now), UTC)
        return Cycle(number, created, progress.upto, upto, digest(settings), files)

    def _redraft(self, cycle: Cycle) -> list[str]:
        """Draft an old cycle, and return the files that are not as they were."""
        before = {file.name: file.sha256 for file in cycle.files}
        draft(self.warehouse, self._outbox, self.ledger.settings(cycle), cycle)
        return [file.name for file in cycle.files if file.sha256 != before[file.name]]

    def _issue(self, cycle: Cycle, names: list[str], seq: int) -> None:
        self._outbox.seal_drafts(names)
        self.ledger.progress.publishing, self.ledger.progress.unpublished = cycle.number, names
        self.ledger.save(seq, cycle, self.settings)
        self._publish()

    def _publish(self) -> None:
        unpublished = self.ledger.progress.unpublished
        while unpublished:
            self._outbox.publish(unpublished.pop(0))
            self.ledger.save()

    def _recover(self) -> None:
        progress = self.ledger.progress
        if not progress.unpublished:
            return
        if not self._outbox.is_sealed:
            cycle = self.ledger.cycle(progress.publishing)
            assert cycle
            wanted = {*self._redraft(cycle), *progress.unpublished}
            self._issue(cycle, [name for name in _names(cycle) if name in wanted], self.ledger.seq)
            return
        if not self._outbox.draft(progress.unpublished[0]).exists():  # renamed just before the kill
            sync(self._outbox.folder)
            del progress.unpublished[0]
            self.ledger.save()
        self._publish()

    def _refuse_to_overwrite(self, cycle: Cycle) -> None:
        for name in _names(cycle):
            if (self._outbox.folder / name).exists():
                raise Failure(
                    f"{self._outbox.folder / name} is already there, from another feed or warehouse.",
                    "Give each feed its own folder. If this one has moved, name its old path: --cursor PATH",
                )

    def _starting_seq(self) -> int:
        start, latest = self._policy.start or "", self.warehouse.catalog.seq
        if start == "now":
            return latest
        if not (start.isascii() and start.isdigit()) or int(start) > latest + 1:
            raise UsageError(f"--from {start}: expected start, now or a _seq up to {latest + 1}.")
        return max(int(start) - 1, 0)


def _names(cycle: Cycle) -> list[str]:
    """In the order in which they appear."""
    return [*(file.name for file in cycle.files), manifest_name(cycle.number)]
