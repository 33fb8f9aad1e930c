"""Loading a source's stream into a scratch warehouse, while the source takes it for a mere look."""

import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from rtdw_cli.durable import link
from rtdw_cli.errors import BadData, Failure, TryAgain
from rtdw_cli.faults import fault_point
from rtdw_cli.sources.source import Source
from rtdw_cli.stream.events import Batch, Commit, Control, Open, Reject, Truncate
from rtdw_cli.stream.writer import Writer
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import FILE, Catalog
from rtdw_cli.warehouse.folder import Warehouse

Command = Sequence[str]


class Look(Writer):
    """Its open line has no token, so the source never hears of a loader, and keeps nothing for one.

    Failed events are left out: no table that is compared lacks them, and they would fail the load.
    """

    def __init__(self, descriptor: int, real: Catalog) -> None:
        super().__init__(descriptor)
        self._real = real
        self.source = ""
        self.is_of_files = False
        self.position: str | None = None  # of the last commit line that was written by itself
        self.replaced: set[str] = set()  # the tables that were sent whole, by their names in the source

    def control(self, line: Control) -> None:
        if isinstance(line, Open):
            if self._real.source(line.source).position is None:
                raise Failure(
                    f"nothing of {line.source} has been loaded into {self._real.folder}.",
                    "If it has another name or is in another warehouse, give --name or -w.",
                )
            self.source, line = line.source, Open(line.source, line.after, files=line.files)
            self.is_of_files = line.files
        elif isinstance(line, Commit):
            self.position = line.position
        elif isinstance(line, Truncate):
            self.replaced.add(line.table or "")
        elif isinstance(line, Reject) and line.set_aside:
            return
        super().control(line)

    def batch(self, batch: Batch) -> None:
        misfits = {line: reject for line, reject in batch.rejects.items() if not reject.set_aside}
        super().batch(replace(batch, rejects=misfits))


def look(source: Source, commands: Sequence[Command], real: Catalog, target: Path) -> Look:
    """Run `capture | COMMAND | ...` to its end. The last command loads `target`."""
    with ExitStack() as stack:
        messages = stack.enter_context(tempfile.TemporaryFile())
        processes: list[subprocess.Popen[bytes]] = []
        for command in commands:
            before = processes[-1].stdout if processes else None
            process = subprocess.Popen(
                command, stdin=before or subprocess.PIPE, stdout=subprocess.PIPE, stderr=messages
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
            if before:
                before.close()
        pipe = processes[0].stdin
        assert pipe
        writer = Look(pipe.fileno(), real)
        with pipe, suppress(BrokenPipeError):  # then a command has failed, and tells why
            source.capture(writer)
        statuses = {process.wait() for process in processes} - {0}
        if writer.is_of_files and statuses == {
            BadData.status
        }:  # bad lines are no failure, if the rest loaded
            with Warehouse(target) as loaded:
                if writer.position and loaded.catalog.source(writer.source).position == writer.position:
                    return writer
        if statuses:
            messages.seek(0)
            kind = TryAgain if TryAgain.status in statuses else Failure
            raise kind("the source's rows could not be staged.", messages.read().decode(errors="replace"))
        return writer


def clone(real: Warehouse, folder: Path) -> None:
    """Copy a warehouse as it is now. Its files never change, so links to them will do."""
    with Warehouse.open(folder, create=True):
        pass
    (folder / FILE).unlink()
    with locks.pinned(real.folder / "pins"):
        fault_point("write", folder)
        real.catalog.execute("VACUUM INTO ?", str(folder / FILE))
        with Warehouse(folder) as copy:
            copy.catalog.execute("PRAGMA journal_mode = WAL")
            for file in copy.catalog.files():
                link(real.folder / file, folder / file)
