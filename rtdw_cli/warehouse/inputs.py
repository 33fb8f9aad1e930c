"""Loading files and standard input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rtdw_cli.errors import BadData
from rtdw_cli.progress import Report
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Batch, Event, Open, Reject
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin, open_decoder
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.load import Loader, Outcome
from rtdw_cli.warehouse.sources import check_warehouse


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
            events = _uncut(decoder, blocks) if replacing else decoder.events(blocks)
            checked = _checked(events, folder, is_saved=source.is_file)
            at_once = paths != [STDIN] or decoder.is_document
            loader.load(checked, at_once, expected_table=table or source.stem)
        outcome = loader.finish()
        if options.types and outcome.changes:
            outcome.unused_types = sorted(options.types.keys() - _columns(warehouse, prefix))
        return outcome


def _columns(warehouse: Warehouse, prefix: str) -> set[str]:
    """Every stored column, in both of the ways that --type may name it."""
    tables = filter(None, map(warehouse.catalog.table, warehouse.catalog.labels()))
    return {
        name
        for table in tables
        for column in table.live_columns
        for name in (column.name, f"{table.name.removeprefix(prefix)}.{column.name}")
    }


def _uncut(decoder: Decoder, blocks: Iterable[Block]) -> Iterator[Event]:
    """Refuse input that stops inside a record, as when its writer dies: it is not the whole table."""
    unended: list[int] = []

    def watched() -> Iterator[Block]:
        for block in blocks:
            if not block.is_ended and not decoder.is_document:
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
