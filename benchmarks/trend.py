"""How soon departures are found, and how often falsely, beside a fixed threshold.

Each shape is six weeks of generated rows. A quarter of its groups get a ramp, a step or an outage in the last
two weeks, and a quarter get nothing. The threshold is each group's range in the first four.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.harness import Bench, Job, parse

Floats = NDArray[np.float64]

_START = int(datetime(2025, 5, 5, tzinfo=UTC).timestamp())  # a Monday
_LEARNING, _HOURS = 4 * 168, 6 * 168
_PLANTS = {"ramp": 96, "step": 24, "outage": 6}  # and their hours
_KINDS = (*_PLANTS, "nothing")
_CHANGE = 0.5  # of a step, and at the top of a ramp; up in half the groups, and down in the others
_ONE_ALARM = 6  # hours within which a threshold's crossings count once


class Shape(NamedTuple):
    name: str
    seed: int
    measure: str
    rate: Callable[[Floats, Floats], Floats]  # rows an hour, by the hour of the day and the day of the week
    wander: float = 0  # how far the rate strays, for hours together
    growth: float = 0  # a week
    spread: float = 0.3  # of the logarithm of a row's amount
    grain_minutes: int = 60


def _peak(hour: Floats, at: float, width: float) -> Floats:
    return np.exp(-(((hour - at + 12) % 24 - 12) ** 2) / (2 * width**2))


# The detector's constants were not chosen on these shapes or seeds. Keep it so.
SHAPES = (
    Shape(
        "meals: counts with two peaks a day",
        9101,
        "count(*)",
        lambda hour, day: (6 + 50 * _peak(hour, 12, 1.5) + 80 * _peak(hour, 19, 2)) * (1 + 0.4 * (day >= 4)),
    ),
    Shape(
        "office: sums, closed at night and on Sundays, growing",
        9102,
        "sum(amount)",
        lambda hour, day: 70.0 * ((hour >= 7) & (hour < 20) & (day < 6)) * (1 - 0.6 * (day == 5)),
        growth=0.01,
        spread=0.8,
    ),
    Shape(
        "traffic: counts by 15 minutes that wander",
        9103,
        "count(*)",
        lambda hour, day: 25 + 70 * _peak(hour, 21, 4),
        wander=0.08,
        grain_minutes=15,
    ),
    Shape(
        "latency: averages with no season",
        9104,
        "avg(amount)",
        lambda hour, day: 4 + 30 * _peak(hour, 14, 4),
        spread=0.7,
    ),
    Shape(
        "rare: counts of about two an hour", 9105, "count(*)", lambda hour, day: 1 + 3 * _peak(hour, 10, 3)
    ),
)


def bench_detection(bench: Bench) -> None:
    for shape in SHAPES:
        evaluate(bench, shape)


def evaluate(bench: Bench, shape: Shape) -> None:
    groups, each_hour = len(_KINDS) * bench.scaled(40), 60 // shape.grain_minutes
    values, onsets = _generate(bench, shape, groups)
    select = f"select series, {shape.measure} as measured from events group by 1"
    bench.shell(f"""
        rm -rf warehouse
        rtdw-load events.parquet
        rtdw-agg add flow '{select}' --time happened --grain {shape.grain_minutes}m
    """)
    since, until = (
        datetime.fromtimestamp(_START + 3600 * each, UTC).isoformat() for each in (_LEARNING, _HOURS)
    )
    [timing] = bench.measure(Job("rtdw", f"rtdw-trend flow --since {since} --at {until}"), runs=1)

    ours = np.zeros(values.shape, np.int8)  # +1 or -1 where an alarm begins
    for row in parse(timing.output):
        if row["event"] == "start":
            bucket = (int(datetime.fromisoformat(row["bucket"]).timestamp()) - _START) * each_hour // 3600
            ours[bucket, row["series"]] = 1 if row["direction"] == "up" else -1
    learned = values[: _LEARNING * each_hour]
    fixed = (values > np.nanmax(learned, axis=0)).astype(np.int8) - (values < np.nanmin(learned, axis=0))
    fixed[np.isnan(values) & ~np.isnan(learned).any(axis=0)] = -1

    for kind in _PLANTS:
        found = (_detection(alarms, onsets, kind, each_hour) for alarms in (ours, fixed))
        bench.report(f"{shape.name}; {kind}s", next(found), peer=f"fixed threshold: {next(found)}")
    rates = (_false_alarms(alarms, onsets, each_hour) for alarms in (ours, fixed))
    bench.report(f"{shape.name}; false alarms", next(rates), peer=f"fixed threshold: {next(rates)}")
    bench.report(f"{shape.name}; two weeks of {groups} groups", str(timing))


def _sign(group: int) -> int:
    return 1 if _KINDS[group % len(_KINDS)] != "outage" and group // len(_KINDS) % 2 else -1


def _generate(bench: Bench, shape: Shape, groups: int) -> tuple[Floats, NDArray[np.int64]]:
    """Write events.parquet, and return the measure by bucket and group, and where each plant begins."""
    dice, each_hour = np.random.default_rng(shape.seed), 60 // shape.grain_minutes
    hours = np.arange(_HOURS * each_hour) / each_hour
    usual = shape.rate(hours % 24, hours // 24 % 7) * (1 + shape.growth) ** (hours / 168) / each_hour
    strayed, kept = dice.normal(0, shape.wander, (len(hours), groups)), 0.8 ** (1 / each_hour)
    for bucket in range(1, len(hours)):
        strayed[bucket] = kept * strayed[bucket - 1] + np.sqrt(1 - kept**2) * strayed[bucket]
    rates, prices = usual[:, None] * dice.uniform(0.5, 1.5, groups) * np.exp(strayed), np.ones(strayed.shape)

    may_begin = (usual > 0) & (hours >= _LEARNING + 24) & (hours < _HOURS - max(_PLANTS.values()))
    onsets = dice.choice(np.flatnonzero(may_begin), groups)
    for group, onset in enumerate(onsets):
        kind = _KINDS[group % len(_KINDS)]
        length = _PLANTS.get(kind, 0) * each_hour
        if kind == "outage":
            rates[onset : onset + length, group] = 0
        elif length:
            share = np.arange(1, length + 1) / length if kind == "ramp" else 1
            changed = prices if shape.measure.startswith("avg") else rates
            changed[onset : onset + length, group] *= 1 + _sign(group) * _CHANGE * share

    counts = dice.poisson(rates)
    cells = np.repeat(np.arange(counts.size), counts.ravel())
    amounts = 20 * dice.lognormal(0, shape.spread, len(cells)) * prices.ravel()[cells]
    seconds = _START + cells // groups * shape.grain_minutes * 60
    rows = {
        "happened": pa.array(seconds * 1_000_000, pa.timestamp("us", "UTC")),
        "series": cells % groups,
        "amount": amounts,
    }
    pq.write_table(pa.table(rows), bench.folder / "events.parquet")
    sums = np.bincount(cells, amounts, counts.size).reshape(counts.shape)
    measures = {
        "count(*)": counts * 1.0,
        "sum(amount)": sums,
        "avg(amount)": sums / np.where(counts, counts, np.nan),
    }
    return measures[shape.measure], onsets


def _detection(alarms: NDArray[np.int8], onsets: NDArray[np.int64], kind: str, each_hour: int) -> str:
    """Found means an alarm in the right direction while it lasts. The delay runs to that bucket's end."""
    planted = range(_KINDS.index(kind), len(onsets), len(_KINDS))
    delays = []
    for group in planted:
        during = alarms[onsets[group] : onsets[group] + _PLANTS[kind] * each_hour, group] == _sign(group)
        if during.any():
            delays.append((during.argmax() + 1) / each_hour)
    return f"{len(delays)} of {len(planted)} found" + (
        f", after a median {np.median(delays):g} h" if delays else ""
    )


def _false_alarms(alarms: NDArray[np.int8], onsets: NDArray[np.int64], each_hour: int) -> str:
    """In the groups with nothing planted, and in the others until it begins."""
    count = buckets = 0
    for group, onset in enumerate(onsets):
        clean = alarms[
            _LEARNING * each_hour : None if _KINDS[group % len(_KINDS)] == "nothing" else onset, group
        ]
        count += np.count_nonzero(np.diff(np.flatnonzero(clean), prepend=-np.inf) > _ONE_ALARM * each_hour)
        buckets += len(clean)
    weeks = buckets / each_hour / 168
    return f"{count / weeks:.3f} a week for each group ({count} in {weeks:.0f} weeks)"
