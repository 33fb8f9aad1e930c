"""Whether the server still holds the log from a position on. If not, it would silently start elsewhere."""

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.sources.postgres import pgoutput
from rtdw_cli.sources.postgres.copying import Pause
from rtdw_cli.sources.postgres.log import open_log
from rtdw_cli.sources.postgres.position import Position, State, Witness, parse_lsn
from rtdw_cli.sources.postgres.server import Connection, Server, value
from rtdw_cli.sources.postgres.slots import Slot, find_slot, has_publication

_ASK_SECONDS = 0.05
_RESTORED = "the server's log is not the one that was read, as when a server is restored from a backup"
_LOSSES = {
    "wal_removed": "the server has discarded the log that the slot held (see max_slot_wal_keep_size)",
    "idle_timeout": "the server has given up the slot as unused (see idle_replication_slot_timeout)",
}


class Gap(Failure):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"can't go on from the warehouse's position: {reason}.",
            "To take a new snapshot and go on from there, run the same line once with --resync.",
        )


def overtaken() -> TryAgain:
    return TryAgain("another capture has moved this source on.", "Run the same line again.")


def check_publication(db: Connection, name: str) -> None:
    """From version 18, the server sends nothing of one that is gone, and gives no error."""
    if not has_publication(db, name):
        raise Gap(f"the publication {name} was dropped")


def check_slot(db: Connection, state: State, position: Position) -> Slot:
    slot = find_slot(db, state.slot or "")
    if slot is None:
        raise Gap(f"the server has no slot {state.slot}")
    if slot.loss:
        raise Gap(_LOSSES.get(slot.loss, f"the server has invalidated the slot ({slot.loss})"))
    if slot.confirmed > position.lsn:
        raise Gap(
            "the slot is past it, as when the slot is made anew or the warehouse is restored from a backup"
        )
    check_publication(db, state.publication)
    if parse_lsn(value(db, "SELECT pg_current_wal_insert_lsn()::text")) < position.lsn:
        raise Gap(_RESTORED)
    return slot


def check_history(server: Server, db: Connection, state: State, position: Position, pause: Pause) -> None:
    """Read again the end of what the slot was never told had been stored, and see that it is the same."""
    confirmed, last = check_slot(db, state, position).confirmed, position.witness
    if confirmed == position.lsn:
        return
    expected = [last] if last and last.lsn >= confirmed else []
    start = Position(expected[0].lsn if expected else confirmed)
    found: list[Witness] = []
    with open_log(server, db, state.slot or "", state.publication, start, pause) as log:
        while not log.has_reached(position.lsn) and len(found) <= len(expected):
            messages = log.read(_ASK_SECONDS, position.lsn)
            found += [messages.commit(index)[1] for index in messages.find(pgoutput.COMMIT)[:2]]
            if not len(messages):
                log.ask()
    if found != expected:
        raise Gap(_RESTORED)
