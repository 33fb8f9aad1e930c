"""The folder that a consumer reads: the names of its files, and how they appear and go.

A file is drafted in a hidden folder and then renamed. So a draft that is gone has been published, whether or
not the consumer has taken the file since, unless someone has cleared the drafts too. The seal tells of that.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from rtdw_cli.durable import rename, sync, sync_all
from rtdw_cli.errors import TryAgain

_EXTENSIONS = {"csv": "csv", "tsv": "tsv", "fixed": "dat"}
_NUMBERED = re.compile(r".*\.([0-9]{6,})\.\w+")
_UNSAFE = re.compile(r"[^\w.-]|^[.-]")
_LONGEST_STEM = 200  # bytes; most file systems allow a name 255


def file_name(table: str, number: int, format_: str) -> str:
    """No table's name can make it hidden, an option, or a path to somewhere else."""
    stem = _UNSAFE.sub(lambda match: {".": "%2E", "-": "%2D"}.get(match[0]) or quote(match[0], ""), table)
    if len(stem.encode()) > _LONGEST_STEM:
        stem = f"{stem.encode()[: _LONGEST_STEM - 17].decode(errors='ignore')}~{_digest(table)}"
    return f"{stem}.{number:06}.{_EXTENSIONS[format_]}"


def manifest_name(number: int) -> str:
    return f"manifest.{number:06}.json"


class Outbox:
    def __init__(self, folder: Path, feed: str) -> None:
        self.folder = folder
        self._drafts = folder / f".drafts-{_digest(feed)}"
        self._seal = self._drafts / ".seal"

    def start_drafts(self) -> None:
        self.discard_drafts()
        self._drafts.mkdir(0o700, parents=True)

    def draft(self, name: str) -> Path:
        return self._drafts / f".{name}.part"

    def seal_drafts(self, names: Iterable[str]) -> None:
        """Make the drafts durable. From here on, only publishing takes one away."""
        sync_all([self.draft(name) for name in names])
        sync(self._drafts)
        self._seal.touch()
        for folder in (self._drafts, self.folder, self.folder.absolute().parent):
            sync(folder)

    @property
    def is_sealed(self) -> bool:
        return self._seal.exists()

    def publish(self, name: str) -> None:
        try:
            rename(self.draft(name), self.folder / name)
        except FileNotFoundError:
            self.discard_drafts()
            raise TryAgain(
                f"the draft of {name} was taken from {self._drafts}; the next run writes it again.",
                "Have the consumer leave hidden files alone.",
            ) from None
        sync(self.folder)

    def discard_drafts(self) -> None:
        if self._drafts.exists():
            self._seal.unlink(missing_ok=True)
            shutil.rmtree(self._drafts)

    def cycles(self) -> set[int]:
        """The numbers that the folder's files have."""
        return {int(match[1]) for path in self.folder.glob("*") if (match := _NUMBERED.fullmatch(path.name))}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
