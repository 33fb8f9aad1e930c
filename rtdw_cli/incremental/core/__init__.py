"""Keeping a SELECT's result current from the changes to its tables. It only writes SQL; callers run it.

A change is rows with a `_weight`: -1 for each old row and +1 for each new one. Every relation that goes in is
a table's name or a parenthesised SELECT, and every one that comes out is a parenthesised SELECT.

    plan = analysis.analyze(connection, sql)

The connection must have the tables by their names, but they may be empty. SQL that is wrong raises
`duckdb.Error`; SQL that can only be recomputed raises `Unmaintainable`, whose text is the reason. A `Plan`
(plan.py) is plain text that msgspec can store, and only `analysis` and `syntax` import sqlglot. It holds for
as long as the columns of its `sources` keep their types. Then, with an `Input` for each of `plan.tables`:

    inputs = {"package": Input(present, changes), "city": Input(present)}  # present: after the changes

    delta.net(plan, table, changes)       the changes, less those that cancel in the columns that are read
    delta.joined_changes(plan, inputs, fields)   any fields of the joined, filtered rows that came and went

Without groups (`not plan.is_grouped`), there is no state:

    delta.all_rows(plan, inputs)          the result
    delta.changed_rows(plan, inputs)      its changes, with a `_weight`

With groups, the state has a row a group, in `plan.state_columns`: keys `_k0`…, `_count`, and parts `_p0`…

    state.from_scratch(plan, inputs)      the state of all groups
    state.differences(plan, inputs)       what the changes do to each group that they touch
    state.merge(plan, differences, old)   those groups' new state; `_count` is 0 for any now gone
    state.result(plan, state, carry)      the result's rows for some of the state

So a result's change is `result` of the touched groups' new state, less `result` of their old. A plan without
keys has one state row, and one result row, even at `_count` 0. `merge` uses the changes alone, and marks
groups `_stale` where that is not enough; `state.recomputed` gives the state of those. `present` is read only
for joins and for stale groups. No group is stale if `plan.by_weights_alone`, nor after nothing but inserts if
`plan.rolls_up`.

`now()` makes SQL unmaintainable. To slide a window, or to run many queries as one, put the time or the
constants in a table, join it, and give its changes like any other's. `syntax.parse` and `syntax.write` do
such rewriting without changing what DuckDB's functions mean.
"""
