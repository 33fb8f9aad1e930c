"""The commands that write into our pipe, and whether they failed. The pipe itself ends alike either way.

Only Linux tells, and only of commands that were still running when we began.
"""

import ctypes
import fcntl
import os
import signal
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PATIENCE_SECONDS = 1  # a command closes its output a moment before it ends
_PIDFD_OPEN = 434  # the system call, since conda's Pythons lack os.pidfd_open
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # which fields are wanted or filled, and the wait status


class Producer(NamedTuple):
    name: str
    pid: int
    handle: int  # a pidfd, which keeps the status after the shell has collected it

    def status(self) -> int | None:
        """As `subprocess` gives it: negative for a signal, and None until it is known."""
        with suppress(OSError):
            info = fcntl.ioctl(self.handle, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            filled, status = _PIDFD_INFO.unpack(info)
            if filled & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        with suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"Z":  # it has ended, and is not yet collected
                return os.waitstatus_to_exitcode(int(fields[-1]))
        return None


def producers_of(paths: Iterable[str]) -> list[Producer]:
    """The commands of our own pipeline that lead to these inputs, the nearest first. `-` is stdin."""
    pipes = [_pipe("/dev/stdin" if path == "-" else path) for path in paths]
    relatives = [*_children(os.getppid()), *_children(os.getpid())] if any(pipes) else []
    outputs = {pid: _pipe(f"/proc/{pid}/fd/1") for pid in relatives if pid != os.getpid()}
    found = []
    while pipes:
        pipe = pipes.pop()
        for pid in [pid for pid, output in outputs.items() if pipe and output == pipe]:
            del outputs[pid]
            pipes.append(_pipe(f"/proc/{pid}/fd/0"))
            with suppress(OSError):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                if (handle := ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)) >= 0:
                    found.append(Producer(name, pid, handle))
    return found


def failure_among(producers: Iterable[Producer]) -> str | None:
    """Once their output has ended: what became of one that failed."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for producer in producers:
        while Path(f"/proc/{producer.pid}").exists() and producer.status() is None:
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        status = producer.status()
        if status and status not in (-signal.SIGPIPE, 128 + signal.SIGPIPE):  # as `head` ends its writer
            how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            return f"{producer.name} {how}"
    return None


def _pipe(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        if Path(path).is_fifo():
            status = Path(path).stat()
            return status.st_dev, status.st_ino
    return None


def _children(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []
