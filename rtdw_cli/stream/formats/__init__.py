"""The formats of files and their options, which `rtdw-load` and `rtdw-capture` share."""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rtdw_cli.errors import BadData, UsageError

if TYPE_CHECKING:
    from rtdw_cli.stream.formats.decoder import Decoder

# For each name that --format takes, the module and its `Decoder`. Only the one in use is imported.
FORMATS = {
    "ndjson": ("rtdw_cli.stream.formats.ndjson", "Ndjson"),
    "json": ("rtdw_cli.stream.formats.ndjson", "JsonDocument"),
    "csv": ("rtdw_cli.stream.formats.delimited", "Csv"),
    "tsv": ("rtdw_cli.stream.formats.delimited", "Tsv"),
    "parquet": ("rtdw_cli.stream.formats.parquet", "Parquet"),
    "debezium": ("rtdw_cli.stream.formats.envelopes.debezium", "Debezium"),
    "maxwell": ("rtdw_cli.stream.formats.envelopes.maxwell", "Maxwell"),
    "canal": ("rtdw_cli.stream.formats.envelopes.canal", "Canal"),
    "wal2json": ("rtdw_cli.stream.formats.envelopes.wal2json", "Wal2json"),
    "singer": ("rtdw_cli.stream.formats.envelopes.singer", "Singer"),
}
_BY_SUFFIX = {".ndjson": "ndjson", ".jsonl": "ndjson", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_WORKBOOKS = (".xlsx", ".xls", ".ods")
SUFFIXES = frozenset({*_BY_SUFFIX, *_WORKBOOKS, ".json", ".log", ".txt", ".parquet", ".zip"})

_COMPRESSED = re.compile(r"\.(?:gz|zst|zstd|bz2|xz|lz4)$", re.IGNORECASE)
_ROTATED = re.compile(r"(?<=\w)(\.[A-Za-z]+)[.-]\d[\d_.-]*$|\.\d{1,3}$")
_JSON_DOCUMENT = re.compile(rb"\s*(?:\[\s*(?:[{\]]|$)|\{[ \t]*[\r\n])")
_DELIMITED = re.compile(rb"[^{\r\n,;\t]*([,;\t]).*\n.*\1")


@dataclass(frozen=True)
class FormatOptions:
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None  # lines above the header; None has it checked that there are none
    header: tuple[str, ...] | None = None  # for a file that has none
    nulls: tuple[str, ...] = ()
    date_formats: tuple[str, ...] = ()
    decimal_mark: str | None = None  # None refuses the numbers that depend on it

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise UsageError(
                f"--format {self.format}: there is no such format.", f"Use {', '.join(FORMATS)}."
            )
        if self.delimiter is not None and not re.fullmatch(r"[\x01-\t\x0b\x0c\x0e-!#-~]", self.delimiter):
            raise UsageError("--delimiter takes one ASCII character, such as ';', or the word tab.")
        try:
            b"a".decode(self.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding}: there is no such encoding.", "Try cp1252, latin-1 or utf-16."
            ) from None


def original_path(path: str) -> str:
    """A file's path before it was rotated or compressed: app.log.2.gz was app.log."""
    return _ROTATED.sub(r"\1", _COMPRESSED.sub("", path))


def refuse_unreadable(name: str, head: bytes, encoding_remedy: str) -> None:
    """Say what an input is, if no format could read it."""
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BadData(
            f"{name} is a workbook or a zip archive, which rtdw does not read.",
            "Save the sheet as CSV, or unpack the archive.",
        )
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:2]:
        raise BadData(f"{name} is not UTF-8.", encoding_remedy)
    if head.startswith(b"SQLite format 3\0"):
        raise BadData(
            f"{name} is a SQLite database.", f"To read it: rtdw-capture sqlite://{Path(name).absolute()}"
        )


def decoder_for(name: str, head: bytes, options: FormatOptions) -> "type[Decoder]":
    """The decoder for an input, by --format, its name and its first bytes."""
    suffix = Path(original_path(name)).suffix.lower()
    refuse_unreadable(name, head, "Name its encoding, as in --encoding utf-16")
    module, decoder = FORMATS[_format_of(suffix, head.removeprefix(b"\xef\xbb\xbf"), options.format)]
    found: type[Decoder] = getattr(importlib.import_module(module), decoder)
    return found


def refuse_all_but_lines(name: str, head: bytes) -> None:
    """For the commands that read only the stream. Capture makes one of any format."""
    refuse_unreadable(name, head, "Pass it through: rtdw-capture FILE --encoding utf-16 |")
    head = head.removeprefix(b"\xef\xbb\xbf")
    if head.startswith(b"PAR1\x15"):
        what = "Parquet"
    elif _JSON_DOCUMENT.match(head) and not re.search(rb'(?m)^\{".*\}\r?$', head):
        what = "a JSON document"
    elif _DELIMITED.match(head) and b'{"' not in head:
        what = "CSV"
    else:
        return
    raise BadData(
        f"{name} looks like {what}, but must have one JSON object a line.",
        "Pass it through: rtdw-capture FILE |",
    )


def _format_of(suffix: str, head: bytes, named: str | None) -> str:
    if named not in (None, "json"):
        return str(named)
    if not named and suffix in _BY_SUFFIX:
        is_array = _BY_SUFFIX[suffix] == "ndjson" and re.match(rb"\[\s*\n\s*\{", head)
        return "json" if is_array else _BY_SUFFIX[suffix]
    if not named and (suffix == ".parquet" or head.startswith(b"PAR1\x15")):
        return "parquet"
    if _JSON_DOCUMENT.match(head):
        return "json"
    return "csv" if not named and suffix == ".txt" and not head.lstrip().startswith(b"{") else "ndjson"
