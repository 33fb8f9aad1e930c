"""Loading files and standard input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rtdw_cli.progress import Report
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Event, Open, Reject
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.decoder import Origin, open_decoder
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
        reader = Reader(replace(options, known=loader.known, replayable=True))
        for path in paths:
            source = Input(path, report)
            decoder, blocks = open_decoder(Origin(source, table or source.stem, reader, formats))
            checked = _checked(decoder.events(blocks), folder, is_saved=source.is_file)
            at_once = paths != [STDIN] or decoder.is_document
            loader.load(checked, at_once, expected_table=table or source.stem)
        return loader.finish()


def _checked(events: Iterable[Event], folder: Path, is_saved: bool) -> Iterator[Event]:
    for event in events:
        # A saved stream may be loaded anywhere: its positions still stop doubles and gaps.
        if isinstance(event, Open) and not is_saved:
            check_warehouse(event, folder)
        yield event
