"""A file that is appended to, or a FIFO."""

import errno
import fcntl
import os
import select
import stat
import termios
import time
from collections.abc import Callable
from pathlib import Path

from rtdw_cli.durable import end_torn_line, sync, write_all
from rtdw_cli.serving.dispatch.settings import Settings
from rtdw_cli.serving.dispatch.targets import Message, MessageTarget, Undelivered

_POLL_SECONDS = 0.005
_STDOUT = Path("/dev/stdout")


class File(MessageTarget):
    IS_BULK = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        given = settings.text("file") or ""
        self._path = settings.folder / (_STDOUT if given == "-" else Path(given).expanduser())
        self.shown = f"file {self._path}"
        self._pipe: int | None = None  # it stays open, or its reader would take each message for the last
        self._unwritten: tuple[str, memoryview] | None = None  # a message's key, and the rest of it
        self._deadline = 0.0

    def send(self, message: Message) -> None:
        self._deadline = time.monotonic() + self.timeout
        try:
            if self._pipe is None:
                descriptor = self._open()
                if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                    try:
                        self._append(descriptor, message.lines)
                    finally:
                        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing a copy of stdout would not
                        os.close(descriptor)
                    return
                self._pipe = descriptor
            self._pour(self._pipe, message)
        except OSError as error:
            self.close()
            has_no_reader = error.errno in (errno.ENXIO, errno.EPIPE)
            if has_no_reader and self._path == _STDOUT:  # as after `| head`: no other will come
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise Undelivered("nothing is reading it" if has_no_reader else f"{error.strerror}") from None

    def close(self) -> None:
        pipe, self._pipe, self._unwritten = self._pipe, None, None
        if pipe is not None:
            os.close(pipe)

    def _open(self) -> int:
        """Anew each time, so that a log may be rotated."""
        if self._path == _STDOUT and not stat.S_ISFIFO(os.fstat(1).st_mode):
            return os.dup(1)  # with its own offset, it would be written over; and a socket can't be opened
        return os.open(
            self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o600
        )

    def _append(self, descriptor: int, lines: bytes) -> None:
        os.set_blocking(descriptor, True)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            write_all(descriptor, lines)
            return
        self._until(lambda: _lock(descriptor), "another writer has it locked")
        size = os.fstat(descriptor).st_size
        try:
            end_torn_line(descriptor)
            write_all(descriptor, lines)
        except OSError:
            os.ftruncate(descriptor, size)
            raise
        sync(self._path)
        if not size:
            sync(self._path.resolve().parent)

    def _pour(self, pipe: int, message: Message) -> None:
        """A message is delivered once it has been read. After a time-out it goes on where it stopped."""
        self._until(lambda: _lock(pipe), "another writer has it locked")
        key, rest = self._unwritten or (None, memoryview(b""))
        if key != message.key:
            rest = memoryview(rest.tobytes() + message.lines)
        self._unwritten = message.key, rest
        while len(rest):
            self._until(lambda: bool(_events(pipe, select.POLLOUT)), "its reader has stopped reading")
            rest = rest[os.write(pipe, rest) :]
            self._unwritten, self._deadline = (message.key, rest), time.monotonic() + self.timeout
        self._until(lambda: _is_drained(pipe), "its reader has stopped reading")
        self._unwritten = None
        fcntl.flock(pipe, fcntl.LOCK_UN)

    def _until(self, is_ready: Callable[[], bool], reason: str) -> None:
        while not is_ready():
            if time.monotonic() > self._deadline:
                raise Undelivered(reason)
            time.sleep(_POLL_SECONDS / 5)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _events(pipe: int, wanted: int) -> int:
    poll = select.poll()
    poll.register(pipe, wanted)
    return sum(events for _, events in poll.poll(_POLL_SECONDS * 1000))


def _is_drained(pipe: int) -> bool:
    def is_empty() -> bool:
        return not any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))

    if not is_empty() and _events(pipe, 0) & select.POLLERR and not is_empty():
        raise BrokenPipeError(errno.EPIPE, "")
    return is_empty()
