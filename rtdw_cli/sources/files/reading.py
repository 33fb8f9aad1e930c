"""Sending what is new in one file."""

import os
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain
from pathlib import PurePath

from rtdw_cli.sources.files.marks import Content, Mark, stamp_of
from rtdw_cli.sources.files.relay import Relay
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.events import Event
from rtdw_cli.stream.formats import decoder_for
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin
from rtdw_cli.stream.reader import Reader

# Seconds for which a file must be still, before a last record with no line end is taken for whole.
_STILL, _STILL_IF_FOLLOWING = 1, 5
_ABANDONED = 60  # and before a quote that is left open is taken for a mistake


class Reading:
    def __init__(
        self, content: Content, mark: Mark, reader: Reader, relay: Relay, options: CaptureOptions
    ) -> None:
        self._content, self._mark, self._relay, self._options = content, mark, relay, options
        self._status = os.fstat(content.descriptor)
        self._is_waiting = False
        kind = decoder_for(mark.original, content.first(), options.files.formats)
        self._source, self._chunks = content.open(mark.offset - mark.unended, report=options.report)
        table = options.files.table or PurePath(mark.original).stem
        memo = deepcopy(mark.memo) if mark.offset else {}
        self._decoder: Decoder = kind(Origin(self._source, table, reader, options.files.formats, memo))

    def send(self, after_block: Callable[[], None]) -> None:
        """Whenever `after_block` is called, the mark stands just after what has been sent."""
        if self._decoder.is_sequential:
            for block in self._decoder.blocks(self._chunks, self._mark.line):
                if self._take(block):
                    after_block()
        elif not self._mark.offset:
            self._send_whole()
        self._mark.stamp = None if self._is_waiting else stamp_of(self._status)

    def _send_whole(self) -> None:
        head = next(self._chunks, b"")
        self._relay.send(self._decoder.events(self._decoder.blocks(chain([head], self._chunks))))
        for chunk in self._content.open()[1]:
            self._mark.advance(chunk)

    def _take(self, block: Block) -> bool:
        mark, decoder = self._mark, self._decoder
        sent, fresh = block.data[: mark.unended], block.data[mark.unended :]
        if not fresh or not (block.is_ended or self._is_final(block)):
            return False
        if decoder.is_document:
            self._relay.send(decoder.events([block]))
        else:
            self._relay.send(list(self._events(block, sent, fresh)))  # all of them or, on an error, none
        mark.advance(fresh)
        may_grow = not block.is_ended and decoder.records_can_grow and decoder.looks_whole(block)
        mark.unended = len(block.data) if may_grow else 0
        mark.line += 0 if may_grow else decoder.count_lines(block.data)
        mark.memo = deepcopy(decoder.origin.memo)
        return True

    def _events(self, block: Block, sent: bytes, fresh: bytes) -> Iterator[Event]:
        if sent and (fresh.startswith((b"\r", b"\n")) or sent.endswith(b"\r")):
            block = Block(fresh, block.line + self._decoder.count_lines(sent))
        elif sent:
            yield from self._decoder.retractions(Block(sent, block.line))
        yield from self._decoder.events([block])

    def _is_final(self, last: Block) -> bool:
        """Whether to send a record that no line end follows. Otherwise it waits for its other half."""
        decoder, follow = self._decoder, self._options.follow
        if decoder.is_document or self._content.is_compressed:
            return True
        if decoder.looks_whole(last):
            return not decoder.records_can_grow or self._is_still(_STILL_IF_FOLLOWING if follow else _STILL)
        has_lines = decoder.count_lines(last.data) > 0
        if has_lines and self._age() > _ABANDONED:
            return True
        self._is_waiting = has_lines
        if not follow and last.data.strip() and (has_lines or self._age() > _ABANDONED):
            what = decoder.unfinished if has_lines else "the last line is unfinished"
            self._options.warn(f"{self._source.name}:{last.line}: {what}; it waits for the rest.")
        return False

    def _is_still(self, seconds: float) -> bool:
        if not self._options.follow:
            time.sleep(max(seconds - self._age(), 0))
        is_unchanged = stamp_of(os.fstat(self._content.descriptor)) == stamp_of(self._status)
        self._is_waiting = not is_unchanged or (self._options.follow and self._age() < seconds)
        return not self._is_waiting

    def _age(self) -> float:
        return abs(time.time() - self._status.st_mtime)  # another machine's clock may be ahead
