"""One run of capture over files: look, send what is new, commit, and if following look again."""

import secrets
import time
from contextlib import suppress

import msgspec

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.sources.files.inferred import Inferred
from rtdw_cli.sources.files.ledger import Ledger
from rtdw_cli.sources.files.listing import Listed, Listing
from rtdw_cli.sources.files.marks import Mark
from rtdw_cli.sources.files.reading import Reading
from rtdw_cli.sources.files.relay import Relay
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.blocks import Input
from rtdw_cli.stream.events import Commit, Pause, Truncate
from rtdw_cli.stream.formats.decoder import Origin, open_decoder
from rtdw_cli.stream.formats.envelopes import VERSIONS_TABLE
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

_POLL_SECONDS = 0.02
_COMMIT_SECONDS = 1  # between commits, while there is a backlog
_HEARTBEAT_SECONDS = 1
_UPLOAD_SECONDS = 5  # a follower keeps quiet about a damaged file that was written to so lately


class State(Inferred):
    """What the warehouse stores with the position."""

    since: int = msgspec.field(default_factory=time.time_ns)
    marks: list[Mark] = msgspec.field(default_factory=list)


class Run:
    def __init__(self, handshake: Handshake, options: CaptureOptions, writer: Writer) -> None:
        self._handshake, self._options, self._writer = handshake, options, writer
        stored = handshake.stored()
        self._state = msgspec.convert(stored.state, State)
        self._position = stored.position
        self._relay = Relay(writer, options.selection)
        self._reader = self._state.reader(options.files, handshake)
        self._committed_state = stored.state
        self._committed_at = time.monotonic()
        self._failed = 0
        writer.control(handshake.open_line(stored.position, files=True))

    def send_pipe(self, source: Input) -> None:
        """A pipe can't be read again, so whatever comes is new."""
        files = self._options.files
        decoder, blocks = open_decoder(
            Origin(source, files.table or source.stem, self._reader, files.formats)
        )
        committed = 0
        for event in decoder.events(blocks):
            self._relay.send([event])
            is_due = isinstance(event, Pause) and self._relay.lines_sent > committed
            if is_due and not decoder.is_document:
                self._commit()
                committed = self._relay.lines_sent
        self._commit()
        self._report_bad_data()

    def send_files(self, listing: Listing) -> None:
        state = self._state
        ledger = Ledger(listing, state.marks, state.since, self._options.files.formats.encoding)
        if self._options.resync is not None:
            self._send_again(ledger)
        while True:
            began, before = time.process_time(), msgspec.json.encode(state.marks)
            changed = ledger.changed(lambda file, error: self._give_up(ledger, file, error))
            if not all(self._send_file(ledger, file, mark) for file, mark in changed):
                self._rewind()
                continue
            has_moved = msgspec.json.encode(state.marks) != before
            if has_moved or not self._options.follow:
                self._commit()
            elif time.monotonic() - self._committed_at > _HEARTBEAT_SECONDS:
                self._commit(has_moved=False)
            if not self._options.follow:
                return self._report_bad_data()
            # A large folder is looked at less often.
            idle = max(_POLL_SECONDS, 10 * (time.process_time() - began))
            self._writer.pause(_POLL_SECONDS if has_moved else idle)

    def _send_again(self, ledger: Ledger) -> None:
        """Replace the tables with what the files hold, in one transaction, or not at all."""

        def refuse(file: Listed, error: Exception) -> None:
            raise error

        files = ledger.start_over(refuse)
        self._relay.send(Truncate(table) for table in self._state.columns if table != VERSIONS_TABLE)
        for file, mark in files:
            with ledger.opened(file) as content:
                Reading(content, mark, self._reader, self._relay, self._options).send(lambda: None)
        self._commit()

    def _send_file(self, ledger: Ledger, file: Listed, mark: Mark) -> bool:
        """False if the file failed after a part of it had gone, which must then not be committed."""
        marked = self._relay.lines_sent  # those that the mark accounts for

        def after_block() -> None:
            nonlocal marked
            marked = self._relay.lines_sent
            if time.monotonic() - self._committed_at > _COMMIT_SECONDS:
                self._commit()

        try:
            with suppress(FileNotFoundError), ledger.opened(file) as content:
                Reading(content, mark, self._reader, self._relay, self._options).send(after_block)
        except (BadData, PermissionError) as error:
            if self._relay.lines_sent > marked:
                self._pass_over(ledger, file, error)
                return False
            self._give_up(ledger, file, error)
        return True

    def _rewind(self) -> None:
        """Go back to the last commit. Another open line has the loader drop what has come since."""
        self._state.marks[:] = msgspec.convert(self._committed_state, State).marks
        self._reader = self._state.reader(self._options.files, self._handshake)
        self._relay.rewind()
        self._writer.control(self._handshake.open_line(self._position, files=True))

    def _give_up(self, ledger: Ledger, file: Listed, error: Exception) -> None:
        if not self._options.follow or abs(time.time() - file.status.st_mtime) >= _UPLOAD_SECONDS:
            self._pass_over(ledger, file, error)

    def _pass_over(self, ledger: Ledger, file: Listed, error: Exception) -> None:
        """One bad file does not hold up the others. It is tried again when it changes, or next run."""
        ledger.pass_over(file)
        self._failed += 1
        if isinstance(error, Failure):
            self._options.warn(str(error), error.remedy)
        else:
            self._options.warn(f"{file.path}: {getattr(error, 'strerror', error)}.")

    def _commit(self, has_moved: bool = True) -> None:
        state = None
        if has_moved or not self._position:
            # The count orders positions, and the rest tells two runs from one position apart.
            count = int((self._position or "0").partition("-")[0]) + 1
            self._position = f"{count}-{secrets.token_hex(4)}"
            self._state.note([self._reader], self._relay)
            state = self._committed_state = msgspec.to_builtins(self._state)
        now = instant(time.time_ns() // 1000)
        self._writer.control(Commit(self._handshake.source, self._position, now, state))
        self._relay.note_commit()
        self._committed_at = time.monotonic()

    def _report_bad_data(self) -> None:
        if not self._options.is_look:
            self._relay.report_rejects()
        if self._failed:
            raise BadData(f"files that were not read to their end: {self._failed:,}; the others were sent.")
