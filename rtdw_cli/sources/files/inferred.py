"""What a capture remembers of the types that it has inferred, so that a later run reads alike."""

from collections.abc import Iterable
from functools import partial

import msgspec

from rtdw_cli.sources.files.relay import Relay
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import FileOptions
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.table_reader import text_flag
from rtdw_cli.stream.types import TEXT, parse_declarations


class Inferred(msgspec.Struct):
    columns: dict[str, dict[str, Column]] = {}  # by table; the warehouse's columns may be a transform's
    advised: set[tuple[str | None, str | None]] = set()  # the tables and flags of the rejects so far

    def reader(self, files: FileOptions, handshake: Handshake) -> Reader:
        declared, known = parse_declarations(list(files.types)), partial(self._known, handshake)
        return Reader(ReadOptions(files.key, declared, True, known, True, relayed=True))

    def note(self, readers: Iterable[Reader], relay: Relay) -> None:
        for reader in readers:
            self.columns |= {name: table.shape.columns for name, table in reader.tables.items()}
        self.advised |= relay.advised

    def _known(self, handshake: Handshake, table: str) -> Shape:
        stored = handshake.stored_columns(table)
        if table not in self.columns:
            return Shape(stored)
        # A column that has been declared text since, to let its rejects in, takes the next ones too.
        mended = {
            name: column
            for name, column in stored.items()
            if column == Column(TEXT) and (table, text_flag(name)) in self.advised
        }
        return Shape(self.columns[table] | mended)
