"""Aggregates: SELECTs with groups, kept current in the warehouse, perhaps at several grains of time.

Each level of an aggregate is two tables with the key `_group`: the core's state, and the rows of the result.

    definition.find(catalog, name)     what was defined: `grains`, `tz`, `group_columns`, `measures`
    reading.open_views(warehouse, connection, sql, as_of)   a snapshot whose `agg.*` views are not stale
    running.Runner                     add, run and drop
"""
