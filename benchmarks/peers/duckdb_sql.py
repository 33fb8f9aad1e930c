"""duckdb_sql.py SQL: run it, and print the rows of a last SELECT as NDJSON."""

import json
import sys

import duckdb

connection = duckdb.connect()
connection.execute("SET enable_progress_bar = false")
for statement in connection.extract_statements(sys.argv[1]):
    connection.execute(statement)
if statement.type == duckdb.StatementType.SELECT:
    names = [column[0] for column in connection.description]
    for row in connection.fetchall():
        print(json.dumps(dict(zip(names, row, strict=True)), default=str))
