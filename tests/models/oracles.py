"""What each model should hold, worked out one event at a time from a `Bank`'s own record."""

import hashlib
from datetime import date, datetime, time, timedelta
from itertools import groupby, pairwise
from zoneinfo import ZoneInfo


def values(row, names):
    return row and tuple(row.get(name) for name in names)


def committed(events):
    """The last event of each commit."""
    return [list(group)[-1] for _, group in groupby(events, lambda event: event.commit)]


def stays(events, names):
    """Each run of equal values: the event that began it, and the one that ended it, if any."""
    firsts = [next(group) for _, group in groupby(events, lambda event: values(event.row, names))]
    return [(start, end) for start, end in pairwise([*firsts, None]) if start.row]


def at(events, moment=None, commit=None):
    known = [
        each
        for each in events
        if (not moment or each.time <= moment) and (not commit or each.commit <= commit)
    ]
    return known[-1].row if known else None


def dimension(bank, type1, type2, type3):
    for key, events in bank.events["accounts"].items():
        events = committed(events)
        rows = [event.row for event in events if event.row]
        if not rows:
            continue
        latest = values(rows[-1], type1)
        for name in type3:
            distinct = [None, *(value for value, _ in groupby(row.get(name) for row in rows))]
            latest += (distinct[-1], distinct[-2])
        if not type2:
            yield *key, events[-1].row is None, *latest
            continue
        for start, end in stays(events, type2):
            yield *key, start.time, end and end.time, end is None, *values(start.row, type2), *latest


def facts(bank, type2):
    """Each payment, with the start of its account's row, and whether that account has ever been."""
    for (id_,), payment in bank.rows["payments"].items():
        events = committed(bank.events["accounts"].get((payment["to_bank"], payment["to_no"]), []))
        spans = [(start.time, end and end.time) for start, end in stays(events, type2)]
        spans, found = [(start, end) for start, end in spans if start != end], None
        if payment["at"] and spans:
            moment = max(datetime.fromisoformat(payment["at"]), spans[0][0])
            found = next(
                (start for start, end in spans if start <= moment and (not end or moment < end)), None
            )
        yield id_, found, any(event.row for event in events)


def states(bank, name, known):
    for key, events in bank.events["accounts"].items():
        events = [
            event
            for event, later in pairwise([*events, None])
            if event.row or not later or later.commit != event.commit
        ]
        before = None
        for start, end in stays(events, [name]):
            seconds = end and (end.time - start.time).total_seconds()
            after = end and end.row and end.row[name]
            is_deleted = bool(end and not end.row)
            marks = (start.time, end and end.time, seconds, end is None, is_deleted)
            yield *key, start.row[name], *marks, before, after, *values(start.row, known)
            before = None if is_deleted else start.row[name]


def month_ends(bank, names, zone, months):
    for month in months:
        first, following = date(2024, month, 1), date(2024, month + 1, 1)
        cut = datetime.combine(following, time(), ZoneInfo(zone)).astimezone(ZoneInfo("UTC"))
        for key, events in bank.events["accounts"].items():
            if row := at(events, cut - timedelta(microseconds=1)):
                yield first, following - timedelta(days=1), *key, *values(row, names)


def side_by_side(bank, first, final):
    for key, events in bank.events["accounts"].items():
        rows = [at(events, **first), at(events, **final)]
        if any(rows):
            one, other = (row and row["balance"] for row in rows)
            is_changed = one != other or not all(rows)
            yield *key, is_changed, *map(bool, rows), one, other, (other or 0) - (one or 0)


def hashed(*key):
    texts = (str(value).replace("\\", "\\\\").replace("|", "\\|") for value in key)
    return hashlib.md5("|".join(texts).encode()).hexdigest()


def _payees(bank):
    for (id_,), events in bank.events["payments"].items():
        for event in events:
            if event.row and event.row["to_bank"] is not None:
                yield id_, (event.row["to_bank"], event.row["to_no"]), event.time


def hub(bank):
    sightings = [
        (key, each.time) for key, events in bank.events["accounts"].items() for each in events if each.row
    ]
    sightings += [(key, moment) for _, key, moment in _payees(bank)]
    for key, group in groupby(sorted(sightings), lambda pair: pair[0]):
        yield hashed(*key), *key, next(group)[1]


def link(bank):
    for (id_, key), group in groupby(sorted(_payees(bank)), lambda each: each[:2]):
        yield hashed(id_, *key), hashed(id_), hashed(*key), next(group)[2]


def satellite(bank, names):
    for key, events in bank.events["accounts"].items():
        for start, end in stays(committed(events), names):
            yield hashed(*key), start.time, False, *values(start.row, names)
            if end and not end.row:
                yield hashed(*key), end.time, True, *[None] * len(names)
