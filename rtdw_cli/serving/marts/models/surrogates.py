"""Surrogate keys. A row's is the `_ord` of the change that began it, so every build finds the same one."""

from collections.abc import Sequence

from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, aliases, select
from rtdw_cli.serving.marts.recipe import Inputs
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.records import StoredColumn


def with_earlier_keys(
    inputs: Inputs,
    history: History,
    events: str,
    layout: Layout,
    surrogate: str,
    watched: Sequence[StoredColumn],
    span: tuple[str, str],
) -> str:
    """For a rebuild: the events, where the change that began one of the mart's rows is no longer kept.

    The first event left of such a row takes over its key and its starting time, from the first of the `span`
    columns. No other value passes from the old rows, so what has been erased stays so.
    """
    if inputs.previous is None:
        return events
    connection, compared = inputs.connection, [*history.key, *watched]
    held = connection.sql(f"FROM {inputs.previous}").columns
    if not {surrogate, *layout.names(history.key)} <= set(held):
        return events
    compared = [column for column in compared if layout.names([column])[0] in held]
    start, end = (identifier(name) if name in held else "NULL::TIMESTAMPTZ" for name in span)
    stamps = f"{identifier(surrogate)} AS _ord, {start} AS _ts, {end} AS _end"
    [(count,)] = connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE "lost starts" AS FROM (
            {select(layout.aliased(compared), stamps)} FROM {inputs.previous}
        ) ANTI JOIN {history.versions([], 0)} USING (_ord)
    """).fetchall()
    if not count:
        return events
    same = " AND ".join(
        f"CAST(kept.{name} AS VARCHAR) IS NOT DISTINCT FROM CAST(lost.{name} AS VARCHAR)"
        for name in aliases(compared)
    )
    heirs = f"""(
        SELECT min(kept._ord) AS _ord, false AS _gone, lost._ord AS _old_ord, lost._ts AS _old_ts
        FROM {history.versions(watched, 0)} AS kept JOIN "lost starts" AS lost
            ON {same} AND kept._ord > lost._ord AND (kept._ts >= lost._end) IS NOT TRUE
        GROUP BY lost._ord, lost._ts QUALIFY lost._ord = max(lost._ord) OVER (PARTITION BY min(kept._ord))
    )"""
    return f"""(
        SELECT * EXCLUDE (_old_ord, _old_ts)
            REPLACE (coalesce(_old_ord, _ord) AS _ord, coalesce(_old_ts, _ts) AS _ts)
        FROM {events} LEFT JOIN {heirs} USING (_ord, _gone)
    )"""
