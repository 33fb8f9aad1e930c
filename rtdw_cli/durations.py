"""Durations as options take them: 250ms, 30s, 15m, 1h30m, 2d, 1w."""

import re
from datetime import timedelta

import durationpy

from rtdw_cli.errors import UsageError

# durationpy also takes signs, months of 30 days and years of 365, which would surprise on a calendar.
_DURATION = re.compile(r"(\d+(\.\d+)?(ms|[smhdw]))+")
_REMEDY = "Give a number and a unit (ms, s, m, h, d or w), such as 30s, 15m or 1h30m."


def parse_duration(text: str, option: str, allow_zero: bool = False) -> timedelta:
    """`option` names where the text came from, for messages."""
    try:
        if text != "0" and not _DURATION.fullmatch(text):
            raise ValueError(text)
        duration: timedelta = durationpy.from_str(text)
    except (ValueError, OverflowError):
        raise UsageError(f"{option}: {text!r} is not a duration.", _REMEDY) from None
    if not duration and not allow_zero:
        raise UsageError(f"{option} must be longer than zero.", _REMEDY)
    return duration
