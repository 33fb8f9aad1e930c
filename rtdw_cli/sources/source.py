"""What `rtdw-capture` asks of every source, and which source an address names."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rtdw_cli.errors import UsageError
from rtdw_cli.progress import Report, unreported
from rtdw_cli.sources.selection import Selection
from rtdw_cli.stream.formats import FormatOptions

if TYPE_CHECKING:
    from rtdw_cli.sources.remote import Remote
    from rtdw_cli.sources.templates import Templates
    from rtdw_cli.stream.writer import Writer

# For each URL scheme, the module and its class. Only the one that is asked for is imported.
_SOURCES = {
    "kafka": ("rtdw_cli.sources.kafka.source", "KafkaSource"),
    "mariadb": ("rtdw_cli.sources.mysql", "MysqlSource"),
    "mysql": ("rtdw_cli.sources.mysql", "MysqlSource"),
    "postgres": ("rtdw_cli.sources.postgres", "PostgresSource"),
    "postgresql": ("rtdw_cli.sources.postgres", "PostgresSource"),
    "rtdw": ("rtdw_cli.sources.warehouse", "WarehouseSource"),
    "sqlite": ("rtdw_cli.sources.sqlite", "SqliteSource"),
}
_FILES = ("rtdw_cli.sources.files", "FileSource")  # for an address that is no URL
_POLLING = ("rtdw_cli.sources.polling", "PollingSource")
_CREDENTIALS = re.compile(r":.*@|password=")  # a mistyped URL, which must not be echoed as a path


class Warn(Protocol):
    def __call__(self, message: str, remedy: str | None = None) -> None: ...


def _silent(message: str, remedy: str | None = None) -> None:
    """The default `Warn`."""


@dataclass(frozen=True)
class FileOptions:
    table: str | None = None
    key: tuple[str, ...] | None = None
    types: tuple[str, ...] = ()  # COLUMN=TYPE
    formats: FormatOptions = field(default_factory=FormatOptions)


class Polling(NamedTuple):
    columns: tuple[str, ...]  # COLUMN or TABLE.COLUMN; a table that has none of them is extracted whole
    overlap: timedelta
    every: timedelta


@dataclass(frozen=True)
class CaptureOptions:
    warehouse: Path
    name: str | None = None  # without one, the source takes its database's name
    follow: bool = False
    selection: Selection = field(default_factory=Selection)
    resync: tuple[str, ...] | None = None  # the tables to snapshot again; () is all of them
    install_triggers: bool = False
    report: Report = unreported
    warn: Warn = _silent
    after: "Remote | None" = None  # stands in for the warehouse's folder
    files: FileOptions = field(default_factory=FileOptions)
    polling: Polling | None = None
    max_rate: int | None = None  # of a snapshot, in rows a second
    templates: "Templates | None" = None  # None keeps those of the last run
    is_look: bool = False  # no loader will read the stream, so none is waited for


class Problem(NamedTuple):
    """Something that stands in the way of capture."""

    message: str
    remedy: str | None = None


class Source(Protocol):
    def capture(self, writer: "Writer") -> None:
        """Write the stream from the stored position up to the present, or forever if following."""

    def check(self) -> list[Problem]:
        """What would stop capture. It changes nothing."""

    def drop(self) -> None:
        """Remove what capture has put in the source."""


def open_source(address: str, options: CaptureOptions) -> Source:
    scheme, separator, _ = address.partition("://")
    is_url = bool(separator) or (bool(_CREDENTIALS.search(address)) and not Path(address).exists())
    if is_url and scheme.lower() not in _SOURCES:
        # The address itself is not shown, since it may hold a password.
        raise UsageError(
            "SOURCE is not an address that rtdw knows.",
            "Give postgres://USER@HOST/DATABASE, mysql://USER@HOST/DATABASE, sqlite:///ABSOLUTE/PATH, "
            "kafka://HOST:PORT/TOPIC, rtdw:///ABSOLUTE/PATH, or the path of a file.",
        )
    if is_url and scheme.lower() != "kafka" and options.files != FileOptions():
        raise UsageError(
            "--table, --key, --type and the options of formats are for files and Kafka.",
            "To choose tables: --tables",
        )
    takes_templates = scheme.lower() in ("postgres", "postgresql", "sqlite") and not options.polling
    if options.templates is not None and not takes_templates:
        raise UsageError("--template is for PostgreSQL and SQLite, without --poll.")
    if options.max_rate and not is_url:
        raise UsageError("--max-rate is for the snapshots of databases.")
    module, name = _POLLING if options.polling else _SOURCES[scheme.lower()] if is_url else _FILES
    create: Callable[[str, CaptureOptions], Source] = getattr(importlib.import_module(module), name)
    return create(address, options)
