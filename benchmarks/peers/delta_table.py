"""delta_table.py create FOLDER PARQUET, or merge FOLDER NDJSON: a Delta table of orders, keyed by id."""

import sys

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

action, folder, file = sys.argv[1:]
if action == "create":
    import pyarrow.parquet

    write_deltalake(folder, pyarrow.parquet.read_table(file))
else:
    import pyarrow.json

    table = DeltaTable(folder)
    options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(table.schema().to_arrow()))
    changes = pyarrow.json.read_json(file, parse_options=options)
    merge = table.merge(changes, "old.id = new.id", source_alias="new", target_alias="old")
    print(merge.when_matched_update_all().when_not_matched_insert_all().execute()["num_target_rows_updated"])
