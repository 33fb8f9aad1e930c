"""Telling which mark belongs to which file, through renaming, copying, truncation and compression."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rtdw_cli.errors import BadData
from rtdw_cli.sources.files.listing import Listed, Listing
from rtdw_cli.sources.files.marks import Content, Mark, Stamp, stamp_of
from rtdw_cli.stream.formats import original_path

_GONE_FILES_KEPT = 1_000
_HELD_FILES = 64
_HELD_SECONDS = 300  # for which a file that has left the listing must be still, before it is let go

_Unclaimed = defaultdict[int | str | None, list[Mark]]  # by inode and by original path, latest first


class Ledger:
    def __init__(self, listing: Listing, marks: list[Mark], since: int, encoding: str | None) -> None:
        """`since` is when the source was first captured. What was rotated away before then is left alone."""
        self.marks = marks
        self._listing = listing
        self._since = since
        self._encoding = encoding
        self._held: dict[int, tuple[str, int]] = {}  # by inode: the latest files' paths and descriptors
        self._passed_over: dict[str, Stamp] = {}  # files that are not ours, or can't be read as they stand
        self._verified: set[Mark] = set()  # in this run

    def changed(self, on_error: Callable[[Listed, Exception], None]) -> list[tuple[Listed, Mark]]:
        """The files that may have something new, oldest first, each with its mark."""
        files = self._files()
        stamps = {(file.path, stamp_of(file.status)) for file in files}
        self._passed_over = dict(self._passed_over.items() & stamps)
        claims: dict[Mark, Listed] = {}
        by_stamp = {(mark.inode, mark.stamp): mark for mark in self.marks if mark.stamp}
        unsure = []
        for file in files:
            if mark := by_stamp.get((file.status.st_ino, stamp_of(file.status))):
                claims[mark] = file
            else:
                unsure.append(file)
        settled = set(claims)
        for claim in (self._claim_by_inode, self._claim_by_name, self._claim_as_new):
            unclaimed: _Unclaimed = defaultdict(list)
            for mark in reversed(self.marks):
                if mark not in claims:
                    for key in {mark.inode, mark.original, original_path(mark.path)}:
                        unclaimed[key].append(mark)
            taken = {id(file) for file in claims.values()}
            # A live file goes before its rotations, which may be copies of it.
            for file in sorted(unsure, key=lambda file: (len(file.path), file.path)):
                if id(file) in taken or file.path in self._passed_over:
                    continue
                try:
                    with suppress(FileNotFoundError), self.opened(file) as content:
                        if mark := claim(file, content, unclaimed, claims):
                            claims[mark] = file
                except (BadData, OSError) as error:
                    on_error(file, error)
        self._note(claims)
        changed = [(file, mark) for mark, file in claims.items() if mark not in settled]
        return sorted(changed, key=lambda pair: _age_order(*pair))

    def lost(self, may_be_rewritten: bool) -> list[str]:
        """The files that were read and have gone. Among rotations, a new file is never the old rewritten."""
        rotates = any(mark.path != mark.original for mark in self.marks)
        heirs = {mark.path for mark in self.marks if mark.inode} if may_be_rewritten and not rotates else ()
        return [mark.path for mark in self.marks if not mark.inode and mark.path not in heirs]

    def start_over(self, on_error: Callable[[Listed, Exception], None]) -> list[tuple[Listed, Mark]]:
        """As `changed`, but every file that is still there, with nothing of it read."""
        for mark in self.marks:
            mark.stamp = None
        files = [(file, Mark(mark.path, mark.original, mark.inode)) for file, mark in self.changed(on_error)]
        self.marks[:] = [mark for _, mark in files]
        return files

    def pass_over(self, file: Listed) -> None:
        """Until it changes."""
        self._passed_over[file.path] = stamp_of(file.status)

    @contextmanager
    def opened(self, file: Listed) -> Iterator[Content]:
        """The file stays open afterwards, so that it can be read to its end wherever it is moved."""
        file.check_name()
        inode = file.status.st_ino
        descriptor = self._held.pop(inode)[1] if inode in self._held else os.open(file.path, os.O_RDONLY)
        if os.fstat(descriptor).st_ino != inode:
            os.close(descriptor)
            raise FileNotFoundError(file.path)  # rotated since it was listed
        self._held[inode] = file.path, descriptor
        yield Content(file.path, descriptor, self._encoding)
        if len(self._held) > _HELD_FILES:
            os.close(self._held.pop(next(iter(self._held)))[1])

    def _files(self) -> list[Listed]:
        present = [mark for mark in self.marks if mark.inode]
        files = self._listing.files({mark.path for mark in present}, {mark.inode or 0 for mark in present})
        listed = {file.status.st_ino for file in files}
        for inode, (path, descriptor) in list(self._held.items()):
            if inode not in listed:
                status = os.fstat(descriptor)
                # A file that another has replaced under its name has been superseded, not moved.
                is_replaced = not status.st_nlink and any(file.path == path for file in files)
                if is_replaced or time.time() - status.st_ctime > _HELD_SECONDS:
                    os.close(self._held.pop(inode)[1])
                else:
                    files.append(Listed(path, status, is_named=False))
        return files

    def _claim_by_inode(
        self, file: Listed, content: Content, unclaimed: _Unclaimed, claims: dict[Mark, Listed]
    ) -> Mark | None:
        for mark in unclaimed[file.status.st_ino]:
            is_renamed = file.is_named and original_path(file.path) not in (
                mark.original,
                original_path(mark.path),
            )
            # Renaming leaves the time of writing alone, so this is another file, perhaps with equal content.
            is_reborn = (
                mark.stamp
                and mark.stamp[0] == file.status.st_size
                and mark.stamp[1] != file.status.st_mtime_ns
            )
            if mark in claims or (is_renamed and (is_reborn or not mark.offset)):
                continue
            has_only_grown = mark in self._verified and (mark.stamp or (0,))[0] < file.status.st_size
            if content.continues(mark, thorough=not has_only_grown):
                self._verified.add(mark)
                return mark
        return None

    def _claim_by_name(
        self, file: Listed, content: Content, unclaimed: _Unclaimed, claims: dict[Mark, Listed]
    ) -> Mark | None:
        """A file may be replaced by a longer one, or live on as a copy."""
        original = original_path(file.path)
        marks = [mark for mark in unclaimed[original] if mark.offset and mark not in claims]
        for mark in marks:
            if content.continues(mark, thorough=True):
                return mark
        for mark in marks:
            # Lines that came between the copying and the truncation have been read, though no file has them.
            is_its_rotation = mark.inode and mark.path == original != file.path
            if is_its_rotation and content.begins_as(mark) and content.summary(mark.offset)[0] < mark.offset:
                mark.offset, mark.checksum = content.summary()
                mark.tail, mark.unended = (0, 0), 0
                return mark
        return None

    def _claim_as_new(
        self, file: Listed, content: Content, unclaimed: _Unclaimed, claims: dict[Mark, Listed]
    ) -> Mark | None:
        original = original_path(file.path)
        is_rotation = file.path != original
        is_missed = is_rotation and file.status.st_mtime_ns > self._since and self._is_followed(original)
        if not (file.is_named or is_missed):
            self.pass_over(file)
            return None
        if is_rotation and self._is_copy(content, original, claims):
            return None
        self.marks.append(Mark(file.path, original))
        return self.marks[-1]

    def _is_followed(self, original: str) -> bool:
        return any(mark.original == original for mark in self.marks)

    def _is_copy(self, content: Content, original: str, claims: dict[Mark, Listed]) -> bool:
        """Whether rotation is half done, and this is, so far, a copy of a file that is still there."""
        head = content.first()
        for mark, other in list(claims.items()):
            if mark.original == original:
                with self.opened(other) as theirs:
                    if (
                        theirs.first().startswith(head)
                        and theirs.summary((ours := content.summary())[0]) == ours
                    ):
                        return True
                    if not theirs.continues(mark, thorough=False):
                        return True  # it was truncated just now; the next look will tell
        return False

    def _note(self, claims: dict[Mark, Listed]) -> None:
        for mark, file in claims.items():
            mark.path, mark.inode = file.path, file.status.st_ino
        # A file that could not be read this time may still be its mark's.
        gone = [mark for mark in self.marks if mark not in claims and mark.path not in self._passed_over]
        for mark in gone:
            mark.inode = mark.stamp = None
        forgotten = {*gone[:-_GONE_FILES_KEPT], *(mark for mark in gone if not mark.offset)}
        self.marks[:] = [mark for mark in self.marks if mark not in forgotten]


def _age_order(file: Listed, mark: Mark) -> tuple[int, bool, str]:
    return file.status.st_mtime_ns, file.path == mark.original, file.path
