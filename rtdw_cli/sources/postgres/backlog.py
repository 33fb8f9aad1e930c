"""A long stretch of the log, read by SQL.

Replication costs the server a system call for each change. The same messages come at a third of the cost
from a query on a temporary copy of the slot, which leaves the slot itself where it was.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from psycopg.pq import TransactionStatus

from rtdw_cli.sources.postgres.copying import BLOCK_BYTES, Copy, Pause
from rtdw_cli.sources.postgres.pgoutput import Messages
from rtdw_cli.sources.postgres.position import present_lsn, spell_lsn
from rtdw_cli.sources.postgres.server import Connection, Server, value
from rtdw_cli.sources.postgres.slots import advance_slot, find_slot, temporary_name
from rtdw_cli.stream.blocks import block_bytes

_WORTHWHILE_BYTES = 4 << 20
# Each query reads some of the log again, so they grow. The first is short, to get the loader going.
_FIRST_MESSAGES, _GROWTH, _MOST_MESSAGES = 100_000, 3, 2_700_000
_BYTES_AHEAD = 64 << 20
_WORK_MEMORY = "64MB"  # past this, the server keeps a query's result in a temporary file
_IS_AFFORDABLE = """SELECT current_setting('temp_file_limit') = '-1'
    AND current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) >= 2"""


class Backlog:
    """The transactions that commit before `end`."""

    def __init__(self, db: Connection, slot: str, publication: str, end: int, pause: Pause) -> None:
        self._db, self._slot, self._publication, self._pause = db, slot, publication, pause
        self.end = end
        self._blocks: deque[Messages] = deque()
        self._count, self._block_bytes = _FIRST_MESSAGES, BLOCK_BYTES
        self._copy: Copy | None = self._query()

    def receive(self, seconds: float) -> Messages | None:
        """The next block, which is empty if the server is still at work. None at the end."""
        self._read_ahead()
        if not self._blocks and self._copy:
            self._pause(seconds, [self._copy.socket])
            self._read_ahead()
        if not self._blocks:
            if self._copy:
                return Messages.empty()
            self._db.close()  # and with it goes the temporary slot, which would hold the log
            return None
        messages, later = self._blocks.popleft().cut(self.end)
        if len(later):
            self._blocks.clear()
            self._copy = None
        return messages

    def _read_ahead(self) -> None:
        """Take a result off the server's hands, so that it works on the next while we decode this one."""
        while (copy := self._copy) and sum(len(each.block.data) for each in self._blocks) < _BYTES_AHEAD:
            copy.gather(self._block_bytes)
            if len(copy.data) < self._block_bytes and not copy.is_over:
                return
            self._blocks.append(Messages.from_query(*copy.take()))
            self._block_bytes = block_bytes(self._blocks[-1].count_columns(), BLOCK_BYTES)
            if copy.is_over:
                slot = find_slot(self._db, self._slot)
                self._copy = self._query() if slot and slot.confirmed < self.end else None

    def _query(self) -> Copy:
        changes = (
            f"pg_logical_slot_get_binary_changes('{self._slot}', '{spell_lsn(self.end)}', {self._count},"
            f" 'proto_version', '1', 'messages', 'true', 'publication_names', '{self._publication}')"
        )
        self._count = min(self._count * _GROWTH, _MOST_MESSAGES)
        return Copy(self._db, f"COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)")


@contextmanager
def open_backlog(
    server: Server, db: Connection, slot: str, publication: str, start: int, pause: Pause
) -> Iterator[Backlog | None]:
    """The log from `start` to the present, if it is long enough to pay and the server has room to spare."""
    end = present_lsn(db)
    if end - start < _WORTHWHILE_BYTES or not value(db, _IS_AFFORDABLE):
        yield None
        return
    with server.connect() as reader:
        name = temporary_name()
        reader.execute(f"SET work_mem = '{_WORK_MEMORY}'")
        reader.execute("SELECT pg_copy_logical_replication_slot(%s, %s, true)", [slot, name])
        advance_slot(reader, name, start)
        try:
            yield Backlog(reader, name, publication, end, pause)
        finally:
            if not reader.closed and reader.info.transaction_status == TransactionStatus.ACTIVE:
                reader.cancel()  # or the server would decode on, with no one to send it to
