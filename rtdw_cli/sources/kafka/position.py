"""How far each partition has been read."""

import re
import zlib
from typing import NamedTuple, Self

from confluent_kafka import Message

from rtdw_cli.errors import Failure

_MARK = re.compile(r"([\w.-]+)/(\d+):(\d+)(?::(\d+):([0-9a-f]{8}))?")
_NOTHING = "start"


class Partition(NamedTuple):
    topic: str
    number: int

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(str(message.topic()), message.partition() or 0)

    def __str__(self) -> str:
        return f"{self.topic}/{self.number}"


class Mark(NamedTuple):
    next: int  # the offset to go on from, which may be past the markers of Kafka's transactions
    # The last message taken. Its digest tells it from another at that offset, in a topic made anew.
    last: int = 0
    digest: str = ""

    @classmethod
    def of(cls, message: Message) -> Self:
        offset = message.offset() or 0
        return cls(offset + 1, offset, f"{zlib.crc32(message.value() or b''):08x}")

    def __str__(self) -> str:
        return f"{self.next}:{self.last}:{self.digest}" if self.digest else str(self.next)


Marks = dict[Partition, Mark]


def place_of(message: Message) -> str:
    return f"{Partition.of(message)}:{message.offset()}"


def spell(marks: Marks) -> str:
    return ",".join(f"{each}:{mark}" for each, mark in sorted(marks.items())) or _NOTHING


def parse(position: str | None, source: str) -> Marks:
    marks = {}
    for text in position.split(",") if position and position != _NOTHING else ():
        if not (found := _MARK.fullmatch(text)):
            raise Failure(
                f"the warehouse has a source named {source} that is not Kafka.",
                "Give this one a name of its own: --name NAME",
            )
        marks[Partition(found[1], int(found[2]))] = Mark(int(found[3]), int(found[4] or 0), found[5] or "")
    return marks
