"""Searching a warehouse's folder for a value, as an auditor would."""

import io
import sqlite3
from contextlib import closing

import pyarrow.parquet as pq


def traces(folder, *needles):
    """Where any of the texts is: in a file's name or bytes, or in Parquet once it is decoded."""
    contents = {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    parquet = {name: data for name, data in contents.items() if data.startswith(b"PAR1")}
    with closing(sqlite3.connect(f"file:{folder}/catalog.db?mode=ro", uri=True)) as db:
        parquet |= {f"blob {id_}": data for id_, data in db.execute("SELECT id, data FROM segments") if data}
    for name, data in parquet.items():
        contents[f"{name}, decoded"] = repr(pq.ParquetFile(io.BytesIO(data)).read().to_pydict()).encode()
    return sorted(
        name
        for name, data in contents.items()
        if any(each.encode() in data + name.encode() for each in needles)
    )
