"""Capture, check and drop, for a SQLite database."""

import math
import os
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.sources.sqlite import changelog, events, readers, triggers
from rtdw_cli.sources.sqlite.changelog import LOG, Position
from rtdw_cli.sources.sqlite.database import PATIENCE_SECONDS, Database, path_of
from rtdw_cli.sources.sqlite.readers import READERS, Reader
from rtdw_cli.sources.sqlite.run import Run, lost_position, missing_triggers
from rtdw_cli.sources.sqlite.survey import State, take_survey, verify_selection
from rtdw_cli.stream.writer import Writer

_KIND = "a SQLite database"
_WRITE_ACCESS = (
    "Capture keeps its log in the database: run it as a user who may write the file and its folder."
)


class SqliteSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        self._path = path_of(address)
        self._options = options
        name = options.name or self._path.stem
        self._handshake = Handshake(options.warehouse, name, options.follow, options.after, options.is_look)

    def capture(self, writer: Writer) -> None:
        self._handshake.check_kind(State, _KIND)
        with self._open(math.inf if self._options.follow else PATIENCE_SECONDS) as database:
            run = Run(database, self._handshake, self._options, writer)
            if self._options.follow:
                run.follow()
            else:
                run.catch_up()

    def check(self) -> list[Problem]:
        self._handshake.check_kind(State, _KIND)
        problems = []
        stored = self._handshake.stored().position
        with self._open() as database, database.reading() as view:
            verify_selection(view, self._options.selection)
            survey = take_survey(view, self._options.selection)
            known = msgspec.convert(self._handshake.stored().state or {}, State).events.known
            try:
                events.validate(view, survey, self._options.templates or {}, known, self._handshake)
            except Failure as failure:
                problems.append(Problem(str(failure), failure.remedy))
            if stored and self._options.resync != () and not changelog.holds(view, Position.parse(stored)):
                problems.append(lost_position(database))
            elif not self._options.install_triggers and (
                not changelog.exists(view) or (survey.untriggered and not stored)
            ):
                problems.append(missing_triggers(database, survey))
            problems += [
                self._held_by(reader, "which is no longer there")
                for reader in readers.listed(view)
                if reader.is_gone() and not self._reader().takes_over(reader)
            ]
        if not all(os.access(path, os.W_OK) for path in (self._path, self._path.parent)):
            problems.append(Problem(f"{self._path} can't be written.", _WRITE_ACCESS))
        return problems

    def drop(self) -> None:
        def leave(connection: sqlite3.Connection) -> list[Reader]:
            others = [each for each in readers.listed(connection) if not self._reader().takes_over(each)]
            if any(not each.is_gone() for each in others):
                readers.store(connection, others)
                return others
            triggers.remove_all(connection)
            connection.execute(f"DROP TABLE IF EXISTS {LOG}")
            connection.execute(f"DROP TABLE IF EXISTS {READERS}")
            return []

        with self._open() as database:
            for reader in database.write(leave):
                self._options.warn(*self._held_by(reader, "so the triggers stay"))

    def _reader(self) -> Reader:
        return Reader.of(self._handshake)

    def _held_by(self, reader: Reader, remark: str) -> Problem:
        command = ["rtdw-capture", f"sqlite://{self._path}", "--drop", "-w", reader.folder]
        return Problem(
            f"changes are kept for the warehouse {reader.folder} on {reader.host}, {remark}.",
            f"If it needs them no more: {shlex.join([*command, '--name', reader.source])}",
        )

    @contextmanager
    def _open(self, patience: float = PATIENCE_SECONDS) -> Iterator[Database]:
        try:
            with closing(Database(self._path, patience)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                raise
            is_denied = code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)
            raise Failure(f"{self._path}: {error}.", _WRITE_ACCESS if is_denied else None) from error
