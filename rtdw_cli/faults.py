"""Fault points: the places where a test may have a command killed, or find its disk full or failing.

A point's name is its step and the function that asked for it, such as `stage.outbox.publish:rename`.
`RTDW_FAULT=PATTERN@N=kill|full|io` trips the Nth passage of the points that match, and
`RTDW_FAULT_TRACE=FILE` has each passage appended to a file.
"""

import errno
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from rtdw_cli.errors import UsageError

_FAULT, _TRACE = os.environ.get("RTDW_FAULT"), os.environ.get("RTDW_FAULT_TRACE")
_ERRORS = {"full": errno.ENOSPC, "io": errno.EIO}
# These act for their callers, after whom the point is named.
_PLUMBING = {
    __name__,
    "contextlib",
    "rtdw_cli.durable",
    "rtdw_cli.stream.writer",
    "rtdw_cli.warehouse.catalog",
}
_passages = itertools.count(1)


def fault_point(step: str, path: Path | None = None, partly: Callable[[], object] | None = None) -> None:
    """Call it just before the step. `partly` does half of the step, as a fault may."""
    if _FAULT or _TRACE:
        _pass(f"{_caller()}:{step}", path, partly)


def _pass(point: str, path: Path | None, partly: Callable[[], object] | None) -> None:
    if _TRACE:
        with Path(_TRACE).open("a") as trace:
            trace.write(f"{os.getpid()} {point}\n")
    if not _FAULT:
        return
    if not (fault := re.fullmatch(r"(.+)@([0-9]+)=(kill|full|io)", _FAULT)):
        raise UsageError("RTDW_FAULT is not PATTERN@N=kill, full or io.", "It is for tests: unset it.")
    pattern, count, how = fault.groups()
    if fnmatchcase(point, pattern) and next(_passages) == int(count):
        if partly:
            partly()
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(_ERRORS[how], os.strerror(_ERRORS[how]), path and str(path))


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_globals["__name__"] in _PLUMBING and frame.f_back:
        frame = frame.f_back
    return ".".join([*frame.f_globals["__name__"].split(".")[-2:], frame.f_code.co_name])
