"""The log's decimals, dates and times as the server would print them, a column at a time."""

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.images import Field, decimal_groups, group_bytes
from rtdw_cli.stream.arrays import Bytes, Indices, Mask, stretches, strings

Part = str | tuple[Indices, int]  # a character, or numbers and how many digits each has

_FOUR_DIGITS = (np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10 + ord("0")).astype(np.uint8)


def decimals(block: Block, places: Indices, field: Field) -> pa.StringArray:
    is_negative = block.bytes[places] < 0x80
    parts: list[Part] = ["0", "0"]  # room for the sign, and the zero of 0.5
    done = 0
    for digits in decimal_groups(field.digits, field.scale):
        size = group_bytes(digits)
        # The first bit is inverted, and then all bits of a negative number.
        flips = is_negative * (256**size - 1) ^ (0 if done else 256**size // 2)
        parts += ["."] * (done == field.digits) + [(block.big(places, size) ^ flips, digits)]
        places, done = places + size, done + digits
    return _signed(_grid(parts, len(places)), is_negative, field.digits + 1)


def dates(block: Block, places: Indices, field: Field) -> pa.StringArray:
    packed = block.little(places, 3)
    return _fixed(_grid(_day(packed >> 9, packed >> 5 & 15, packed & 31), len(places)))


def datetimes(block: Block, places: Indices, field: Field) -> pa.StringArray:
    packed = block.big(places, 5) - 2**39
    day = _day(*np.divmod(packed >> 22, 13), packed >> 17 & 31)
    clock = _clock(packed >> 12 & 31, packed >> 6 & 63, packed & 63)
    fraction = _fraction(block.big(places + 5, field.size - 5), field)
    return _fixed(_grid([*day, " ", *clock, *fraction], len(places)))


def timestamps(block: Block, places: Indices, field: Field) -> pa.StringArray:
    seconds = block.big(places, 4)
    days, rest = np.divmod(seconds, 86_400)
    months = days.astype("M8[D]").astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    civil = year + 1970, month + 1, days - months.astype("M8[D]").astype(np.int64) + 1
    part = block.big(places + 4, field.size - 4)
    day = _day(*(each * ((seconds | part) > 0) for each in civil))  # zero stands for the zero date
    clock = _clock(rest // 3600, rest // 60 % 60, rest % 60)
    return _fixed(_grid([*day, " ", *clock, *_fraction(part, field)], len(places)))


def times(block: Block, places: Indices, field: Field) -> pa.StringArray:
    signed = block.big(places, field.size) - 256**field.size // 2
    packed, part = np.divmod(np.abs(signed), 256 ** (field.size - 3))
    clock = _clock(packed >> 12, packed >> 6 & 63, packed & 63, hour_digits=4)
    return _signed(_grid([*clock, *_fraction(part, field)], len(places)), signed < 0, 2)


def _day(year: Indices, month: Indices, day: Indices) -> list[Part]:
    return [(year, 4), "-", (month, 2), "-", (day, 2)]


def _clock(hour: Indices, minute: Indices, second: Indices, hour_digits: int = 2) -> list[Part]:
    return [(hour, hour_digits), ":", (minute, 2), ":", (second, 2)]


def _fraction(stored: Indices, field: Field) -> list[Part]:
    """It is stored with an even number of digits."""
    return [".", (stored // 10 if field.scale % 2 else stored, field.scale)] if field.scale else []


def _grid(parts: list[Part], count: int) -> Bytes:
    end = sum(1 if isinstance(part, str) else part[1] for part in parts)
    grid = np.empty((count, end), np.uint8)
    for part in reversed(parts):
        if isinstance(part, str):
            end -= 1
            grid[:, end] = ord(part)
            continue
        numbers, digits = part
        while digits:
            size = min(digits, 4)
            numbers, low = np.divmod(numbers, 10_000) if digits > 4 else (numbers, numbers)
            grid[:, end - size : end] = _FOUR_DIGITS.take(low, axis=0)[:, 4 - size :]
            end, digits = end - size, digits - size
    return grid


def _fixed(grid: Bytes) -> pa.StringArray:
    return strings(grid.ravel(), np.arange(len(grid) + 1) * grid.shape[1])


def _signed(grid: Bytes, is_negative: Mask, kept_from: int) -> pa.StringArray:
    """The rows without their leading zeros before a column, and with their signs."""
    is_kept = grid[:, : kept_from + 1] != ord("0")
    is_kept[:, kept_from] = True
    rows, flat = np.arange(len(grid)) * grid.shape[1], grid.ravel()
    starts = rows + is_kept.argmax(axis=1) - is_negative
    flat[starts[is_negative]] = ord("-")
    return stretches(flat, starts, rows + grid.shape[1])
