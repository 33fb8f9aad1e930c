"""How far a source's clock is from ours."""

import time


def clock_offset(asked_at: float, microseconds: int) -> float:
    """Seconds by which a clock that was just read is ahead. What the round trip can explain is left out."""
    theirs = microseconds / 1e6
    return round(theirs - min(max(theirs, asked_at), time.time()), 6)
