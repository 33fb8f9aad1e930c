"""DuckDB connections, quoting and output."""
