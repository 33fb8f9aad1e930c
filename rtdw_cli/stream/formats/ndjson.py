"""JSON: one object a line, which is the stream's own format, or a whole document."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.stream.arrays import mask
from rtdw_cli.stream.blocks import BLOCK_BYTES
from rtdw_cli.stream.events import Batch, Event, Pause, Rows
from rtdw_cli.stream.formats.decoder import Block, Decoder, SpelledRows
from rtdw_cli.stream.routing import Routed, route
from rtdw_cli.stream.spelling import concatenate

_LARGEST_DOCUMENT = 1 << 30
_VALUES = msgspec.json.Decoder(msgspec.Raw)
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


class Ndjson(Decoder):
    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        reader, name, table = self.origin.reader, self.origin.name, self.origin.table
        if not reader.options.relayed:
            yield from reader.read((block.text for block in blocks), name, table)
            return
        for block in blocks:
            if not block.text:
                continue
            routed = route(block.text)
            spelled = _prefixed if _is_regular(block.text, routed) else _spelled
            for event in reader.read([block.text], name, table, block.line):
                if isinstance(event, Batch):
                    event = replace(event, rows=[spelled(rows, routed, block.line) for rows in event.rows])
                if not isinstance(event, Pause):
                    yield event
            yield Pause()


def _is_regular(block: bytes, routed: Routed) -> bool:
    """Whether each line begins with a member and has its line end, and none has a `_table` or an `_op`."""
    return (
        routed.is_bare
        and block.endswith(b"\n")
        and not (b"\\" in block and re.search(rb"\\u00[5-7]", block))
        and pc.all(pc.starts_with(routed.lines.view(pa.binary()), b'{"')).as_py()
    )


def _prefixed(rows: Rows, routed: Routed, first_line: int) -> SpelledRows:
    """As `_spelled`, in one pass, for regular lines."""
    start = b'{"_table":%s,"_op":"insert",' % msgspec.json.encode(rows.table)
    lines = routed.pick(rows.lines - first_line).view(pa.binary())
    return SpelledRows(**vars(rows), text=pc.binary_replace_slice(lines, 0, 1, start).view(pa.string()))


def _spelled(rows: Rows, routed: Routed, first_line: int) -> SpelledRows:
    """The rows with their own lines, each of which now names its table."""
    places = rows.lines - first_line
    text = pc.ascii_trim_whitespace(routed.pick(places))
    is_unnamed = np.isin(places, np.concatenate([routed.rows.get(name, []) for name in (None, "")]))
    if is_unnamed.any():
        table = f'"_table":{msgspec.json.encode(rows.table).decode()}'
        members = pc.binary_slice(text.view(pa.binary()), 1, -1).view(pa.string())
        comma = pc.if_else(pc.equal(pc.ascii_ltrim_whitespace(members), ""), "", ",")
        named = concatenate(
            [f'{{{table},"_op":"insert"', comma, members, "}"]
        )  # what a loader routes fastest
        if mask(has_own := pc.match_substring_regex(text, r'"_(?:op|table)"|\\u00[5-7]')).any():
            # Put last, it overrides a _table that is null.
            named = pc.if_else(has_own, concatenate(["{", members, comma, table, "}"]), named)
        text = pc.if_else(is_unnamed, named, text)
    return SpelledRows(**vars(rows), text=concatenate([text, "\n"]))


class JsonDocument(Ndjson):
    """An array of objects, or objects one after another, laid out in any way. Places count the objects."""

    is_document = True

    def blocks(self, chunks: Iterable[bytes], line: int = 1) -> Iterator[Block]:
        document = io.BytesIO()
        for chunk in chunks:
            document.write(chunk)
            if document.tell() > _LARGEST_DOCUMENT:
                raise BadData(
                    f"{self.origin.name} is over the limit of {_LARGEST_DOCUMENT >> 30} GB for a document.",
                    "Give it one object a line: jq -cn --stream 'fromstream(1 | truncate_stream(inputs))'",
                )
        yield Block(document.getvalue(), line, is_ended=False)

    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        for block in blocks:
            yield from super().events(_as_lines(self._objects(block.text)))

    def _objects(self, document: bytes) -> list[msgspec.Raw]:
        try:
            values = _VALUES.decode_lines(document)
            return list(
                chain.from_iterable(
                    _ITEMS.decode(value) if memoryview(value)[0] == ord("[") else [value] for value in values
                )
            )
        except (ValueError, RecursionError) as error:
            raise BadData(
                f"{self.origin.name}: {error}; nothing of it was read.",
                "If it has one object a line: --format ndjson",
            ) from None


def _as_lines(objects: list[msgspec.Raw]) -> Iterator[Block]:
    ends = np.cumsum(np.fromiter(map(len, objects), np.int64, len(objects)))
    cuts = np.unique([0, *np.flatnonzero(np.diff(ends // BLOCK_BYTES)) + 1, len(objects)]).tolist()
    # Valid JSON holds no NUL, and no line end inside a string.
    one_a_line = bytes.maketrans(b"\0\r\n", b"\n  ")
    for start, stop in pairwise(cuts):
        yield Block(b"\0".join([*objects[start:stop], b""]).translate(one_a_line), start + 1)
