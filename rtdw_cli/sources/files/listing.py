"""Which files an address names."""

import glob
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import BadData
from rtdw_cli.stream.formats import SUFFIXES, original_path

_UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", ".swp", "~")


class Listed(NamedTuple):
    path: str
    status: os.stat_result
    is_named: bool  # by the address; the others stand beside such a file, and may once have been it

    def check_name(self) -> None:
        """The path is stored, and may name a table, so it must be text."""
        shown = os.fsencode(self.path).decode(errors="backslashreplace")
        if shown != self.path:
            raise BadData(f"{shown}: this name is not UTF-8.", "Rename the file.")


class Listing:
    def __init__(self, address: str, any_suffix: bool) -> None:
        self.path = os.path.abspath(address)  # noqa: PTH100 (links stay as they are, since they may be moved)
        self._is_glob = glob.has_magic(address) and not Path(address).exists()
        self._address = address
        self._any_suffix = any_suffix

    @property
    def exists(self) -> bool:
        """A glob may match nothing yet, but its folder must be there."""
        if not self._is_glob:
            return Path(self.path).exists()
        return next(each for each in Path(self._address).parents if not glob.has_magic(str(each))).is_dir()

    def files(self, known_paths: Collection[str], known_inodes: Collection[int]) -> list[Listed]:
        """The named files, their rotations, and known files that have been renamed within their folders."""
        named = self._named()
        originals = {original_path(path) for path in (*named, *known_paths)}
        others = {
            entry.path
            for folder in {Path(path).parent for path in originals}
            for entry in _entries(folder)
            if entry.path not in named
            and (entry.inode() in known_inodes or original_path(entry.path) in originals)
        }
        found: dict[tuple[int, int], Listed] = {}  # a file with several names is listed once
        for path in (*sorted(named), *sorted(others)):
            with suppress(FileNotFoundError):
                status = Path(path).stat()
                if stat.S_ISREG(status.st_mode):
                    found.setdefault((status.st_dev, status.st_ino), Listed(path, status, path in named))
        return list(found.values())

    def _named(self) -> set[str]:
        if self._is_glob:
            paths = glob.glob(self._address, recursive=True)  # noqa: PTH207
            return {os.path.abspath(path) for path in paths if _is_finished(Path(path).name)}  # noqa: PTH100
        if not Path(self.path).is_dir():
            return {self.path}
        return {
            entry.path
            for entry in _entries(Path(self.path))
            if _is_finished(entry.name)
            and (self._any_suffix or Path(original_path(entry.name)).suffix.lower() in SUFFIXES)
        }


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from entries


def _is_finished(name: str) -> bool:
    """Whether this is not the name that an upload, an editor or a spreadsheet gives to its work in hand."""
    return not name.startswith((".", "~$")) and not name.lower().endswith(_UNFINISHED)
