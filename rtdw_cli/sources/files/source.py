"""Files as a source."""

import os
from pathlib import Path

from rtdw_cli.errors import BadData, Failure, UsageError
from rtdw_cli.sources.files.listing import Listing
from rtdw_cli.sources.files.marks import Content
from rtdw_cli.sources.files.run import Run, State
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.formats import decoder_for
from rtdw_cli.stream.writer import Writer


class FileSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        if options.resync is not None:
            raise UsageError(
                "--resync is for databases.",
                "To swap a file in for a table: rtdw-load FILE --replace\nTo send files again: --name NEW",
            )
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
        Run(self._handshake, options, writer).send_files(self._listing)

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
