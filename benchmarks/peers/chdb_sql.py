"""chdb_sql.py FOLDER SQL...: run each statement in embedded ClickHouse, and print its rows as NDJSON."""

import sys

from chdb.session import Session

folder, *statements = sys.argv[1:]
with Session(folder) as session:
    session.query("SET output_format_json_quote_64bit_integers = 0")
    for sql in statements:
        print(session.query(sql, "JSONEachRow") or "", end="")
