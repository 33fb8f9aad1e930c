"""Loading files and standard input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rtdw_cli.errors import BadData
from rtdw_cli.producers import Producer, failure_among
from rtdw_cli.progress import Report
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Batch, Event, Open, Reject
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin, open_decoder
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.load import Loader, Outcome
from rtdw_cli.warehouse.loading.sources import check_warehouse

_SAVE_IT = "If the input is whole all the same, save it in a file and load that."


def load_inputs(
    folder: Path,
    paths: list[str],
    table: str | None,
    options: ReadOptions,
    formats: FormatOptions,
    prefix: str,
    replacing: bool,
    on_reject: Callable[[Reject], None],
    report: Report,
    producers: Iterable[Producer] = (),
) -> Outcome:
    for path in paths:
        if path != STDIN:
            Path(path).stat()  # a mistyped name should leave no new warehouse behind
    with Warehouse.open(folder, create=True) as warehouse:
        loader = Loader(warehouse, on_reject, prefix, replacing)
        reader = Reader(replace(options, known=loader.known, replayable=True, holds=True))
        for path in paths:
            source = Input(path, report)
            decoder, blocks = open_decoder(Origin(source, table or source.stem, reader, formats))
            loader.is_feed = decoder.is_feed
            if replacing and source.is_pipe and loader.known(table or source.stem or ""):
                blocks = _not_empty(blocks, source.name)
            events = _uncut(decoder, blocks) if replacing else decoder.events(blocks)
            checked = _checked(events, folder, is_saved=source.is_file)
            at_once = paths != [STDIN] or decoder.is_document
            loader.load(checked, at_once, expected_table=table or source.stem)
        if failure := failure_among(producers):
            raise BadData(f"{failure}, so its output may not be whole; nothing was replaced.", _SAVE_IT)
        outcome = loader.finish()
        if options.types and outcome.changes:
            outcome.unused_types = sorted(options.types.keys() - _columns(warehouse, prefix))
        return outcome


def _columns(warehouse: Warehouse, prefix: str) -> set[str]:
    """Every stored column, in both of the ways that --type may name it."""
    tables = warehouse.catalog.tables()
    return {
        name
        for table in tables
        for column in table.live_columns
        for name in (column.name, f"{table.name.removeprefix(prefix)}.{column.name}")
    }


def _not_empty(blocks: Iterable[Block], name: str) -> Iterator[Block]:
    """An empty pipe is what a command leaves that fails at its start."""
    is_empty = True
    for block in blocks:
        is_empty = is_empty and not block.text.strip()
        yield block
    if is_empty:
        raise BadData(
            f"{name}: nothing came down the pipe; nothing was replaced.",
            "See that its writer ran. To empty the table, load an empty file, such as /dev/null.",
        )


def _uncut(decoder: Decoder, blocks: Iterable[Block]) -> Iterator[Event]:
    """Refuse input that stops inside a record, as when its writer dies: it is not the whole table."""
    unended: list[int] = []

    def watched() -> Iterator[Block]:
        for block in blocks:
            if not block.is_ended and not decoder.is_document:
                if decoder.records_can_grow and decoder.origin.file.is_pipe:  # 12 may be half of 1234
                    raise BadData(
                        f"{decoder.origin.name}:{block.line}: the input ends here with no line end, "
                        "so it may be cut short; nothing was replaced.",
                        _SAVE_IT,
                    )
                unended.append(block.line)
            yield block

    for event in decoder.events(watched()):
        for line, reject in event.rejects.items() if unended and isinstance(event, Batch) else ():
            if line >= unended[0] and not reject.flag:
                raise BadData(
                    f"{reject.place}: the input ends here, cut short: {reject.reason}; nothing was replaced.",
                    "See that its writer finished, and load it again.",
                )
        yield event


def _checked(events: Iterable[Event], folder: Path, is_saved: bool) -> Iterator[Event]:
    for event in events:
        # A saved stream may be loaded anywhere: its positions still stop doubles and gaps.
        if isinstance(event, Open) and not is_saved:
            check_warehouse(event, folder)
        yield event
