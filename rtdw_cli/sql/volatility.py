"""Which of DuckDB's functions may give another answer though no table has changed."""

from rtdw_cli.sql.connection import Connection

# Table functions that read nothing but their arguments. Any other may read a file.
SELF_CONTAINED = ("range", "generate_series", "unnest", "json_each", "json_tree", "repeat")


def volatile_functions(connection: Connection) -> set[str]:
    """Those that may differ from row to row, such as random. The clock's functions are not among them."""
    listed = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
    return {name for (name,) in connection.execute(listed).fetchall()}
