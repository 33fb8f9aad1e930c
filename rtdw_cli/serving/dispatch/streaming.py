"""The courier of a target that takes the whole stream. It reads the log by itself, at its target's pace."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.serving.dispatch.backlog import Position
from rtdw_cli.serving.dispatch.couriers import Courier, Office
from rtdw_cli.serving.dispatch.ledger import Progress
from rtdw_cli.serving.dispatch.lines import narrowed, with_columns
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.targets import StreamTarget, Undelivered
from rtdw_cli.stream.events import Batch, Control, Declared, Open
from rtdw_cli.stream.writer import schema_line
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.batches import text_of
from rtdw_cli.warehouse.following.feed import Feed


class StreamCourier(Courier):
    def __init__(self, office: Office, subscription: Subscription, progress: Progress, folder: Path) -> None:
        super().__init__(office, subscription, progress.trouble)
        assert isinstance(subscription.target, StreamTarget)
        self._target = subscription.target
        self.goal = 0  # the `_seq` to come to
        self._seq = progress.position.seq - 1
        self._folder = folder
        self._reading: tuple[Warehouse, Feed] | None = None
        self._session = ExitStack()
        self._heading = b""

    @property
    def has_work(self) -> bool:
        return (self._seq < self.goal or self._target.is_resyncing) and not self.is_broken

    def note(self) -> None:
        self._office.ledger.note(self.subscription, Progress(Position(self._seq + 1), self.trouble))

    def close(self) -> None:
        super().close()
        if not self.is_busy:
            self._session.close()

    def _step(self) -> bool:
        if not self.has_work:
            return False
        try:
            self._reading = self._reading or self._begin()
            for lines, seq in self._pieces(*self._reading):
                self._target.send(lines, seq)
                if seq is not None:
                    self._seq, self._target.is_resyncing = seq, False
                    self._succeeded()
                    self._save()
                if self._office.is_closing:
                    break
        except Undelivered:
            self._reading = None
            self._session.close()
            raise
        except Failure as failure:
            self.fail(failure)
        return True

    def _begin(self) -> tuple[Warehouse, Feed]:
        wanted = self.subscription
        warehouse = self._session.enter_context(Warehouse(self._folder))
        source = f"dispatch-{warehouse.catalog.id[:8]}-{wanted.name}"
        is_afresh = self._target.is_resyncing
        reached = self._target.resume(warehouse.catalog, source, self._seq)
        if reached > warehouse.catalog.seq and not is_afresh:
            raise Failure(
                f"{self._target.shown} is at _seq {reached}, which this warehouse has not come to.",
                "To send the tables whole and go on: --resync",
            )
        self._seq = self._seq if is_afresh else reached
        after = str(self._seq) if self._seq and not is_afresh else None
        # As files, because the rows may be from many sources, whose clocks must not be merged into one.
        self._heading = _line(Open(source, after, files=True, afresh=is_afresh))
        feed = Feed(warehouse, source, wanted.tables, wanted.where, wanted.tz)
        feed.spells = not wanted.columns
        return warehouse, self._session.enter_context(feed)

    def _pieces(self, warehouse: Warehouse, feed: Feed) -> Iterator[tuple[bytes, int | None]]:
        """Lines, and the `_seq` of the commit that ends them, if one does."""
        columns = self.subscription.columns
        is_afresh = self._target.is_resyncing
        with warehouse.snapshot(feed.wants) if is_afresh else feed.snapshot(self._seq) as snapshot:
            for event in (
                feed.whole(snapshot) if is_afresh else feed.between(snapshot, self._seq, snapshot.seq)
            ):
                if isinstance(event, Declared):
                    self._heading += _line(schema_line(replace(event, shape=narrowed(event.shape, columns))))
                elif not isinstance(event, Batch):
                    self._heading += _line(event)
                else:
                    self.delivered += sum(map(len, event.rows))
                    batch = replace(event, rows=[with_columns(rows, columns) for rows in event.rows])
                    for part in batch.split(int(batch.commit_lines[-1]) + 1) if batch.commits else [batch]:
                        if part.rows or part.commits:
                            lines, self._heading = self._heading + text_of(part).to_pybytes(), b""
                            yield lines, int(part.commits[-1].position) if part.commits else None


def _line(control: Control) -> bytes:
    return msgspec.json.encode(control) + b"\n"
