"""Files as a source."""

import os
from pathlib import Path

import msgspec

from rtdw_cli.errors import BadData, Failure, UsageError
from rtdw_cli.sources.files.ledger import Ledger
from rtdw_cli.sources.files.listing import Listing
from rtdw_cli.sources.files.marks import Content
from rtdw_cli.sources.files.run import Run, State
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.formats import decoder_for
from rtdw_cli.stream.formats.envelopes import VERSIONS_TABLE
from rtdw_cli.stream.writer import Writer
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import SourceRecord, Table


class FileSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        if options.resync:
            raise UsageError("files are read again whole, so --resync takes no TABLE.")
        if options.selection.columns or options.install_triggers:
            raise UsageError(
                "--columns and --install-triggers are for databases.",
                "To drop a file's columns: rtdw-transform",
            )
        if not address:
            raise UsageError("SOURCE is empty.")
        self._address, self._options = address, options
        path = Path(address)
        self._is_pipe = address == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))
        if self._is_pipe and options.resync is not None:
            raise UsageError("a pipe can't be read again, so it takes neither --resync nor --verify.")
        self._listing = Listing(address, any_suffix=options.files.formats.format is not None)
        # Two folders may each have an orders.csv, so the whole path is the name.
        usual = (
            ":".join(filter(None, ["stdin", options.files.table])) if self._is_pipe else self._listing.path
        )
        follows = options.follow and not self._is_pipe
        self._handshake = Handshake(options.warehouse, options.name or usual, follows, options.after)
        self._handshake.check_kind(State, "a capture of files")

    def capture(self, writer: Writer) -> None:
        options = self._options
        if self._is_pipe:
            Run(self._handshake, options, writer).send_pipe(Input(self._address, options.report))
            return
        # A log that has been captured before may be between its rotation and its first new line.
        if not self._listing.exists and self._handshake.stored().position is None:
            if not options.follow:
                raise Failure(self._absence())
            options.warn(self._absence(), "Waiting for it to appear.")
        if options.resync is not None and not options.is_look and (gap := self.gap()):
            raise Failure(
                f"{gap}, so --resync would delete rows that these files don't have.",
                "To load a keyed table's files again: rtdw-load FILE...\n"
                "To make a table just what some files hold: rtdw-load FILE... --replace",
            )
        Run(self._handshake, options, writer).send_files(self._listing)

    @property
    def stored(self) -> SourceRecord:
        return self._handshake.stored()

    def gap(self) -> str | None:
        """Why the tables may rightly hold rows that the files, as they are now, do not."""
        stored = self.stored
        state = msgspec.convert(stored.state, State)
        ledger = Ledger(self._listing, state.marks, state.since, self._options.files.formats.encoding)
        ledger.changed(lambda file, error: ledger.pass_over(file))
        tables: list[Table] = []
        records: list[SourceRecord] = []
        if stored.position and not self._options.after:
            with Warehouse.open(self._options.warehouse) as warehouse:
                tables += filter(None, map(warehouse.catalog.table, sorted(_tables(stored))))
                records += (SourceRecord(**body) for body in warehouse.catalog.entries("source").values())
        # With a key, a file that is written anew is a fresh listing. Without, it is a log that began again.
        if lost := ledger.lost(may_be_rewritten=bool(tables) and all(table.shape.key for table in tables)):
            return f"{lost[0]} is no longer there as it was read"
        for table in tables:
            others = (it.name for it in records if it.name != stored.name and table.name in _tables(it))
            if writer := table.owner or next(others, None):
                return f"{writer} writes {table.name} too"
        return None

    def check(self) -> list[Problem]:
        if self._is_pipe:
            return []
        if not self._listing.exists:
            return [Problem(self._absence())]
        problems, formats = [], self._options.files.formats
        for file in self._listing.files((), ()):
            try:
                file.check_name()
                with Path(file.path).open("rb") as opened:
                    decoder_for(
                        file.path, Content(file.path, opened.fileno(), formats.encoding).first(), formats
                    )
            except BadData as error:
                problems.append(Problem(str(error), error.remedy))
            except OSError as error:
                problems.append(Problem(f"{file.path}: {os.strerror(error.errno or 0)}."))
        return problems

    def drop(self) -> None:
        """Capture puts nothing among the files."""

    def _absence(self) -> str:
        return f"{self._address}: No such file or directory."


def _tables(source: SourceRecord) -> set[str]:
    """Those that a capture of files has written, unless a transform has renamed them."""
    names = source.state["columns"] if "marks" in source.state else ()
    return {source.prefix + name for name in names if name != VERSIONS_TABLE}
