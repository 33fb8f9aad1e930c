"""dlt_load.py FILE FOLDER: NDJSON into Parquet by dlt's quickest way, as Arrow batches."""

import sys
from pathlib import Path

import dlt
import pyarrow.json

file, folder = sys.argv[1], Path(sys.argv[2]).resolve()


@dlt.resource
def orders():
    yield from pyarrow.json.open_json(file, read_options=pyarrow.json.ReadOptions(block_size=16 << 20))


destination = dlt.destinations.filesystem(str(folder / "data"))
pipeline = dlt.pipeline("orders", pipelines_dir=str(folder / "work"), destination=destination)
pipeline.run(orders(), loader_file_format="parquet")
