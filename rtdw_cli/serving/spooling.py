"""Loading standard input into a spool, the private warehouse from which stage or dispatch then reads it.

A spool is a mirror, which has whole tables, or a journal, in which each change is a row. Each command has its
own form of journal, since stage needs a key's change as a delete and an insert, and dispatch the old row.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

from rtdw_cli.errors import TryAgain
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Event, Open, Pause
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.load import Loader


def read_stdin(
    loader: Loader, table: str, options: ReadOptions, source_shape: Callable[[Shape], Shape]
) -> tuple[Event | None, Iterator[Event]]:
    """The first event, by which a new spool's kind is chosen, and the rest.

    `source_shape` takes a journal's own columns out of a stored table's shape.
    """

    def known(name: str) -> Shape | None:
        shape = loader.known(name)
        return shape and source_shape(shape)

    source = Input(STDIN)
    events = Reader(replace(options, known=known)).read(source.blocks(), source.name, table)
    return next((event for event in events if not isinstance(event, Pause)), None), events


def check_continuity(spool: Warehouse, line: Open, is_journal: bool, done: str, advice: str = "") -> None:
    """A journal may begin anywhere in a stream. After that, each input must go on from the last.

    The refusal says that the stream was not `done`, and has the `advice` among its remedies.
    """
    with spool.catalog.transaction():
        stored = spool.catalog.source(line.source)
        if stored.stored_at is None and is_journal:
            spool.catalog.save_source(stored._replace(position=line.after))
        elif stored.position != line.after:
            raise TryAgain(
                f"this stream of {line.source} continues from {line.after or 'nothing'}, but the spool is at "
                f"{stored.position or 'nothing'}; it was not {done}.",
                f"Have capture ask the spool for it: rtdw-capture -w {shlex.quote(str(spool.folder))}\n"
                + f"{advice} To take the rows whatever their position: --plain".lstrip(),
            )
