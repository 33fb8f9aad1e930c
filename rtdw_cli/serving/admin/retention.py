"""Retention: how long a table keeps versions that have ended, and perhaps its rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rtdw_cli.durations import parse_duration
from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.incremental.aggregates.definition import Aggregate
from rtdw_cli.incremental.aggregates.grains import MICROSECONDS
from rtdw_cli.serving.admin.dependents import (
    aggregates_reading,
    cursors_reading,
    find_table,
    marts_reading,
    refuse_derived,
)
from rtdw_cli.serving.admin.derived import run_aggregates
from rtdw_cli.serving.marts.definition import all_marts
from rtdw_cli.serving.marts.inputs import swept_seq
from rtdw_cli.serving.marts.recipes import recipe_of
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.stream import types
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.lost_rows import counting_key, highest_expired_key, is_late, may_have_expired
from rtdw_cli.warehouse.records import StoredColumn, Table
from rtdw_cli.warehouse.sweeping.expiring import expire_versions
from rtdw_cli.warehouse.sweeping.rewriting import delete_rows, no_load, no_sweep
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition
from rtdw_cli.warehouse.views import has_aged

_MEMORY = "550MB"
_LONGEST_SECONDS = 1000 * 366 * 86_400
_FORMS = "Give TABLE=AGE for its history, or TABLE:COLUMN=AGE for its rows, as in events:at=30d"


class Rule(NamedTuple):
    table: str
    column: StoredColumn | None  # by whose time rows expire
    cutoff: int  # in microseconds


@dataclass
class Expired:
    rows: int = 0
    versions: int = 0
    uncounted: dict[str, int] = field(default_factory=dict)  # by table, late rows that aggregates passed over
    holds: list[str] = field(default_factory=list)  # the followers that keep old versions from expiring
    spared: dict[str, list[str]] = field(default_factory=dict)  # by table, the models built from its history


def parse_rules(catalog: Catalog, texts: Sequence[str]) -> list[Rule]:
    """All are checked before anything expires."""
    rules: dict[str, Rule] = {}
    for text in texts:
        subject, _, age = text.rpartition("=")
        if not subject:
            raise UsageError(f"--retain {text} names no table.", _FORMS)
        seconds = parse_duration(age, "--retain", allow_zero=True).total_seconds()
        if seconds > _LONGEST_SECONDS:
            raise UsageError(
                f"--retain {text}: an age is at most 1,000 years.", "Without a rule, all is kept."
            )
        name, colon, label = subject.rpartition(":")
        has_column = colon and subject not in catalog.labels().values()
        table = find_table(catalog, name if has_column else subject)
        if table.name in rules:
            raise UsageError(f"--retain names {table.label} twice.", "A rule for rows covers history too.")
        if table.computed_at is not None:
            raise UsageError(f"{table.label} is a mart, which keeps no history.")
        column = _time_column(catalog, table, label) if has_column else None
        rules[table.name] = Rule(table.name, column, int((time.time() - seconds) * MICROSECONDS))
    return list(rules.values())


def retain(warehouse: Warehouse, rules: Sequence[Rule], is_swept: bool) -> Expired:
    expired = Expired()
    if not is_swept:
        _sweep_in_turn(warehouse)
    with connect(warehouse.scratch / "retain", _MEMORY) as connection:
        for rule in rules:
            is_old = f"_end_ts < make_timestamptz({rule.cutoff})"
            if rule.column:
                cutoff = _whole_buckets(warehouse.catalog, connection, rule)
                while not _expire_rows(warehouse, connection, rule.table, rule.column, cutoff, expired):
                    pass
                is_old = f"({is_old} OR {has_aged(rule.column, rule.column.alias, cutoff)})"
            _expire_history(warehouse, connection, rule, is_old, expired)
    warehouse.collect_garbage()
    return expired


def _sweep_in_turn(warehouse: Warehouse) -> None:
    """A daily --retain often starts with a plain sweep, and must not leave the work to it."""
    while not sweep_partition(warehouse):
        with no_sweep(warehouse):
            pass


def _expire_history(
    warehouse: Warehouse, connection: Connection, rule: Rule, is_old: str, expired: Expired
) -> None:
    if models := _models_of(warehouse, rule):
        expired.spared[find_table(warehouse.catalog, rule.table).label] = models
        return
    _catch_up(warehouse, rule.table)
    with no_sweep(warehouse):
        expired.versions += expire_versions(
            warehouse, connection, rule.table, is_old, lambda: min(_needs(warehouse, rule).values())
        )
    last_seq = find_table(warehouse.catalog, rule.table).last_seq
    expired.holds += [who for who, seq in _needs(warehouse, rule).items() if seq < last_seq]


def _time_column(catalog: Catalog, table: Table, label: str) -> StoredColumn:
    refuse_derived(table)
    times = [each for each in table.live_columns if each.type in types.MOMENTS]
    column = next((each for each in times if each.label.lower() == label.lower()), None)
    if column is None:
        listed = ", ".join(each.label for each in times) or "none"
        raise UsageError(f"{table.label} has no date or timestamp {label}.", f"Those that it has: {listed}")
    for aggregate in aggregates_reading(catalog, [table.name]):
        if aggregate.plan.needs_rows and not _is_timed_by(aggregate, table, column):
            raise Failure(
                f"the aggregate {aggregate.name} would lose its past: it has a measure that needs the rows.",
                f"Keep it to counts and exact sums, or give it --time {column.label} and a --grain.",
            )
    return column


def _is_timed_by(aggregate: Aggregate, table: Table, column: StoredColumn) -> bool:
    labels = [label for label, each in aggregate.inputs.items() if each.name == table.name]
    own = [f"{each.alias}.{column.label}".lower() for each in aggregate.plan.sources if each.table in labels]
    return bool(aggregate.grains) and [aggregate.time.sql.replace('"', "").lower()] == own


def _whole_buckets(catalog: Catalog, connection: Connection, rule: Rule) -> int:
    """The cutoff, set back to the start of a bucket for each aggregate that needs its rows."""
    cutoff = rule.cutoff
    for aggregate in aggregates_reading(catalog, [rule.table]):
        for grain in aggregate.grains if aggregate.plan.needs_rows else ():
            start = aggregate.calendar.bucket(grain, aggregate.calendar.moment(rule.cutoff))
            cutoff = min(cutoff, connection.execute(f"SELECT epoch_us({start})").fetchall()[0][0])
    return cutoff


def _expire_rows(
    warehouse: Warehouse,
    connection: Connection,
    name: str,
    column: StoredColumn,
    cutoff: int,
    expired: Expired,
) -> bool:
    """False if it must begin again."""
    catalog = warehouse.catalog
    _catch_up(warehouse, name)
    with no_load(warehouse, name), warehouse.snapshot(lambda each, _: each == name) as snapshot:
        table = snapshot.tables[name]
        era = Era.all(connection, table, snapshot.files(name))[-1]
        aged = f"(FROM {era.present()} WHERE {has_aged(column, column.alias, cutoff)})"
        aggregates, key = aggregates_reading(catalog, [name]), counting_key(table)
        seen = min((each.cursor(catalog).seq or 0 for each in aggregates), default=snapshot.seq)
        passed = (is_late if any(each.plan.needs_rows for each in aggregates) else may_have_expired)(table)
        [(uncounted, last_uncounted, highest)] = connection.execute(f"""
            SELECT count(*) FILTER ({passed}), max(_seq) FILTER ({passed}), max({key.alias if key else 0})
            FROM {aged}
        """).fetchall()
        if uncounted and last_uncounted > seen:  # after this expiry, aggregates would take them for new
            return False
        now = max(time.time_ns() // 1000, table.last_ts or 0)
        mark = partial(_with_expiry, column=column, cutoff=cutoff, highest=highest, seen=seen)
        count = delete_rows(warehouse, era, aged, now, mark)
    if uncounted and aggregates:
        expired.uncounted[table.label] = uncounted
    if count:
        expired.rows += count
        _sweep_in_turn(warehouse)
    return True


def _with_expiry(table: Table, column: StoredColumn, cutoff: int, highest: int, seen: int) -> Table:
    """Its last commit deleted rows with keys up to `highest`. Aggregates have all that came up to `seen`."""
    # The first says since when rows are missing. Others matter until aggregates have passed them.
    recent = [seq for seq in table.expiries[1:-1] if seq > seen]
    key, before = counting_key(table), highest_expired_key(table) if table.expiries else highest
    earlier = table.expired_before if table.expired_by == column.id else None
    return table._replace(
        expiries=tuple(sorted({*table.expiries[:1], *recent, *table.expiries[-1:], table.last_seq})),
        expired_by=column.id,
        expired_before=max(cutoff, earlier or cutoff),
        expired_key=(key.id, max(highest, before)) if key and before is not None else None,
        resent=(),
    )


def _catch_up(warehouse: Warehouse, name: str) -> None:
    """An aggregate that is behind would hold back what expires."""
    for failure in run_aggregates(warehouse, [name]):
        raise failure


def _models_of(warehouse: Warehouse, rule: Rule) -> list[str]:
    """Those that are made from the table's history. Any erasure or new column builds them from it again."""
    label = find_table(warehouse.catalog, rule.table).label.lower()
    return [
        mart.name
        for mart in all_marts(warehouse.catalog).values()
        if mart.definition.needs_history and label in map(str.lower, recipe_of(mart).reads)
    ]


def _needs(warehouse: Warehouse, rule: Rule) -> dict[str, int]:
    """By follower, the `_seq` from which it needs the table."""
    catalog = warehouse.catalog
    table = find_table(catalog, rule.table)
    if models := _models_of(warehouse, rule):  # added meanwhile
        return {f"the mart {models[0]}": 0}
    needs = {"the next sweep": swept_seq(catalog)}  # new marts are built at the last one
    needs |= {str(reader): reader.seq for reader in cursors_reading(warehouse, table)}
    for aggregate in aggregates_reading(catalog, [table.name]):
        needs[f"the aggregate {aggregate.name}"] = aggregate.cursor(catalog).seq or 0
    for mart in marts_reading(warehouse, [table.name]):
        if mart.built:
            needs[f"the mart {mart.name}"] = mart.built.seq
    # One that was passed by before, such as a cursor that was set back, has nothing left to lose.
    return {who: seq for who, seq in needs.items() if seq >= table.horizon}
