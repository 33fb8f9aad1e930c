"""What every command shares: the warehouse option, progress, messages and exit statuses.

Commands import data libraries inside their functions, so that `--help` is quick.
"""

import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn

import typer

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.interrupts import interrupt_all
from rtdw_cli.progress import Report, unreported

DEFAULT_WAREHOUSE = Path("warehouse")
WarehouseOption = Annotated[
    Path,
    typer.Option("--warehouse", "-w", envvar="RTDW_WAREHOUSE", metavar="DIR", help="The warehouse folder."),
]

_program = "rtdw"
_signals: list[int] = []  # that have asked for a stop


def new_app() -> typer.Typer:
    return typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def chosen_warehouse(context: typer.Context, own: Path) -> Path:
    """-w may come before a subcommand, where the callback keeps it as `context.obj`, or after it."""
    source = context.get_parameter_source("warehouse")
    return own if source and source.name == "COMMANDLINE" else Path(context.obj)


def names(listed: str | None) -> tuple[str, ...] | None:
    """An option's comma-separated names."""
    return None if listed is None else tuple(name.strip() for name in listed.split(",") if name.strip())


def say(message: str, remedy: str | None = None) -> None:
    """Tell the user of a problem, on stderr."""
    lines = [f"{_program}: {message}", *(f"  {line}" for line in (remedy or "").splitlines())]
    with suppress(OSError):  # the log may be on the disk that is full, and the exit status must still tell
        print("\n".join(lines), file=sys.stderr, flush=True)


def summarize(message: str) -> None:
    """Tell a person what was done. Off a terminal, success is silent."""
    if sys.stderr.isatty():
        print(message, file=sys.stderr)


def hint_if_typing() -> None:
    if sys.stdin is not None and sys.stdin.isatty():
        say("reading from the keyboard; Ctrl-D ends the input.")


@contextmanager
def progress(verb: str) -> Iterator[Report]:
    """A bar on a terminal, from the first report until the task is done."""
    if not sys.stderr.isatty():
        yield unreported
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar = bars.add_task(verb)

    def report(task: str, done: int, total: int | None) -> None:
        bars.update(bar, description=f"{verb} {task}", completed=done, total=total)
        if done == total:
            bars.stop()
        else:
            bars.start()

    try:
        yield report
    finally:
        bars.stop()


class _Stopped(BaseException):
    """A signal asked for an orderly stop."""


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one stops at once
    _signals.append(number)
    interrupt_all()
    importing = _outermost_import(frame)
    if importing is None:
        raise _Stopped(number)

    def stop_on_return(current: FrameType, event: str, result: object) -> None:
        if current is importing and event == "return":
            raise _Stopped(number)

    # An exception in the middle of DuckDB's import aborts the process, so it waits for the import's end.
    sys.setprofile(stop_on_return)


def _outermost_import(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            found = frame
        frame = frame.f_back
    return found


def run(app: typer.Typer, program: str, arguments: list[str]) -> NoReturn:
    global _program
    _program = program
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    status = 0
    try:
        app(arguments, prog_name=program)
    except SystemExit as end:
        # typer reports a reader that has left, as `head` does, as a failure.
        status = 0 if isinstance(end.__context__, BrokenPipeError) else int(end.code or 0)
    except _Stopped as stop:
        status = 128 + stop.args[0]
    except Exception as error:
        if os.environ.get("RTDW_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        status = _explain(error)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)  # a thread may be waiting on a pipe, and would hold up an ordinary exit


def _explain(error: Exception) -> int:
    if _signals:  # DuckDB raises an error of its own in place of what interrupts it
        return 128 + _signals[0]
    if isinstance(error, Failure):
        say(str(error), error.remedy)
        return error.status
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or any(
        words in str(error) for words in ("disk is full", "No space left", "File too large")
    ):
        say(
            "the disk is full; nothing that was committed is lost.",
            "Free some space and run the same command again.",
        )
    elif getattr(error, "errno", None) == errno.EIO or "Input/output error" in str(error):
        where = getattr(error, "filename", None)
        say(
            f"{where}: Input/output error." if where else f"{str(error).splitlines()[0]}.",
            "The disk is failing. Once it is sound, run rtdw-admin check, then the same command again.",
        )
    elif isinstance(error, MemoryError):
        say("there is not enough memory; nothing that was committed is lost.")
    elif isinstance(error, OSError):
        say(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    elif odd := [word for word in sys.argv[1:] if re.search("[\udc80-\udcff]", word)]:
        say(f"this argument is not UTF-8: {os.fsencode(odd[0]).decode(errors='backslashreplace')}")
        return UsageError.status
    else:
        say(f"unexpected {type(error).__name__}: {error}", "For the traceback, set RTDW_TRACEBACK=1.")
    return 1
