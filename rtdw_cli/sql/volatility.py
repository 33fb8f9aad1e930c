"""Which of DuckDB's functions may give another answer though no table has changed.

They are listed, since DuckDB's own `stability` says nothing of macros, and is the same for now() and year().
"""

# Table functions that read nothing but their arguments. Any other may read a file.
SELF_CONTAINED = ("range", "generate_series", "unnest", "json_each", "json_tree", "repeat")

DAY = {"current_date", "today"}
CLOCKS = DAY | {
    *("now", "ago", "get_current_time", "get_current_timestamp", "transaction_timestamp"),
    *("current_time", "current_timestamp", "current_localtime", "current_localtimestamp"),
    *("localtime", "localtimestamp", "pg_conf_load_time", "pg_postmaster_start_time"),
    "age",  # of one argument; with two it is steady
}
WITHOUT_PARENTHESES = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# These may differ from row to row, or do something besides.
CHANCES = {
    *("random", "setseed", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "nextval", "currval", "setval"),
    *("current_query", "current_query_id", "current_connection_id", "current_transaction_id"),
    *("stats", "vector_type", "sleep_ms", "pg_sleep", "write_log"),
}
_VARYING = CLOCKS | CHANCES | {"txid_current", "getvariable", "rtdw_seq"}


def may_vary(function: str) -> bool:
    """By its name, in lower case."""
    return function in _VARYING or function.startswith("current_")
