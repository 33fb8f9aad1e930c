"""Reading published Delta tables in two ways that share no code with each other, or with our writer."""

import json
from datetime import datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder

_SCHEMAS = {"present": "main", "history": "history"}


def manifest(lake):
    return json.loads((lake / "_rtdw.json").read_text())


def replayed(folder, version=None):
    """The add actions by path, the schema and the protocol, by the Delta protocol's rules."""
    log = [path for path in sorted((folder / "_delta_log").glob("*.json")) if path.stem.isdigit()]
    first = int(log[0].stem)
    actions = pq.read_table(log[0].with_suffix(".checkpoint.parquet")).to_pylist() if first else []
    for path in log:
        if version is None or int(path.stem) <= version:
            actions += map(json.loads, path.read_text().splitlines())
    files, latest = {}, {}
    for action in actions:
        latest |= {kind: body for kind, body in action.items() if body}
        if add := action.get("add"):
            files[add["path"]] = add
        if remove := action.get("remove"):
            files.pop(remove["path"], None)
    return files, json.loads(latest["metaData"]["schemaString"])["fields"], latest["protocol"]


def by_duckdb(folder, version=None):
    files, fields, _ = replayed(folder, version)
    if not files:
        return []
    for name, add in files.items():
        assert add["size"] == (folder / name).stat().st_size
        assert json.loads(add["stats"])["numRecords"] == pq.read_metadata(folder / name).num_rows
    with duckdb.connect() as connection:
        found = connection.read_parquet([str(folder / name) for name in files], union_by_name=True)
        rows = found.to_arrow_table().to_pylist()
    return [dict.fromkeys(field["name"] for field in fields) | row for row in rows]


def by_datafusion(uri, version=None, where="true", options=None):
    table = DeltaTable(uri, version=version, storage_options=options)
    return pa.table(QueryBuilder().register("t", table).execute(f"select * from t where {where}")).to_pylist()


def bag(rows):
    return sorted(json.dumps(row, sort_keys=True, default=_spelled) for row in rows)


def _spelled(value):
    return str(value.timestamp()) if getattr(value, "tzinfo", None) else str(value)


def assert_level(rtdw, lake, *tables):
    """Both readers find, at the manifest's versions, what rtdw-query finds. For plain types only."""
    listed = manifest(lake)
    assert sorted(listed["tables"]) == sorted(tables)
    reads = {(name, part): f'{schema}."{name}"' for name in tables for part, schema in _SCHEMAS.items()}
    sql = "".join(
        f"select {index} as n, t as row from {table} t;" for index, table in enumerate(reads.values())
    )
    *found, seq = rtdw.query(sql + "select rtdw_seq() as seq")
    assert listed["seq"] == seq["seq"]
    for index, (name, part) in enumerate(reads):
        expected = bag(_with_times(each["row"]) for each in found if each["n"] == index)
        entry = listed["tables"][name][part]
        assert bag(by_duckdb(lake / entry["path"], entry["version"])) == expected, (name, part)
        assert bag(by_datafusion(lake / entry["path"])) == expected, (name, part)


def _with_times(row):
    times = {
        name: datetime.fromisoformat(row[name]) for name in ("_valid_from", "_valid_to") if row.get(name)
    }
    return row | times
