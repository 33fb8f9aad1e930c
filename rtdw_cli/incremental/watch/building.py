"""Choosing how each query is kept current: with the others of its shape, alone, or by recomputing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import duckdb

from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.shapes import CONSTANTS
from rtdw_cli.incremental.watch.grouped import Grouped
from rtdw_cli.incremental.watch.groups import Group
from rtdw_cli.incremental.watch.inputs import Inputs
from rtdw_cli.incremental.watch.planning import Planned, plan_query, plan_shape
from rtdw_cli.incremental.watch.tables import Source, arrive, new_name, store
from rtdw_cli.incremental.watch.views import Filtered, Recomputed, Setting, View
from rtdw_cli.sql.connection import Connection


def build_views(
    connection: Connection, inputs: Inputs, group: Group, sources: Mapping[str, Source], clock: int
) -> Iterator[View]:
    shape = group.shape
    for name in group.tables:
        inputs.check_kept(name, group.wanted)
    inputs.expose(shape.sql, sources)
    setting = Setting(connection, shape.names, connection.sql(shape.sql).columns, sources, clock)
    try:
        first = _plan(connection, shape.sql, sources)
    except Unmaintainable as reason:
        for name in group.tables:
            inputs.check_kept(name, group.wanted, set())
        for name, sql in group.queries.items():
            yield Recomputed(
                replace(setting, names=[name]), sql, partial(inputs.expose, sql, sources), str(reason)
            )
        return

    for name in group.tables:
        for horizons in first.horizons_of(name):
            inputs.check_kept(name, group.wanted, horizons)
    plan = first.plan
    needs_rows = len(plan.sources) > 1 or first.windows or not plan.by_weights_alone
    for source in sources.values():
        if needs_rows or source.key:  # a key's old row is found sooner in memory
            inputs.prefetch(source)
    if len(shape.names) > 1:
        constants = new_name("constants")
        store(connection, constants, shape.constants_from(arrive(connection, shape.constants)))
        connection.execute(f"CREATE OR REPLACE VIEW {CONSTANTS} AS FROM {constants}")
        with suppress(Unmaintainable, duckdb.BinderException):
            yield _maintained(setting, plan_shape(connection, shape, first), first, constants)
            return
        connection.execute(f"DROP TABLE {constants}")
    for name, sql in group.queries.items():
        planned = first if sql is shape.sql else _plan(connection, sql, sources)
        yield _maintained(replace(setting, names=[name]), planned, first, None)


def _plan(connection: Connection, sql: str, sources: Mapping[str, Source]) -> Planned:
    try:
        return plan_query(connection, sql, sources)
    except duckdb.Error:  # the SQL itself is sound, so it was misread
        raise Unmaintainable("it has syntax that only DuckDB itself can read") from None


def _maintained(setting: Setting, planned: Planned, first: Planned, constants: str | None) -> View:
    if planned.plan.is_grouped:
        return Grouped(setting, planned, constants, is_total=not first.plan.keys)
    return Filtered(setting, planned, constants)
