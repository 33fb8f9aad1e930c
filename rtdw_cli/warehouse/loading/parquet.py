"""Writing real-time segments: Parquet, but tuned for speed rather than size."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP_BYTES = 8 << 20  # a reader holds one in memory for each scan
_STAMPS = ("_seq", "_ord", "_ts")


def open_writer(target: Path | pa.NativeFile, schema: pa.Schema, key: list[str]) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        target,
        schema,
        compression="none",
        use_dictionary=False,
        column_encoding=dict.fromkeys(_STAMPS, "DELTA_BINARY_PACKED"),
        write_statistics=["_seq", "_ord", *key[:1]],
        store_schema=False,
        store_decimal_as_integer=True,
    )


def append(writer: pq.ParquetWriter, rows: pa.Table) -> None:
    groups = rows.get_total_buffer_size() // _ROW_GROUP_BYTES + 1
    writer.write_table(rows, row_group_size=len(rows) // groups + 1)


def to_bytes(rows: pa.Table, key: list[str]) -> bytes:
    sink = pa.BufferOutputStream()
    with open_writer(sink, rows.schema, key) as writer:
        append(writer, rows)
    return bytes(sink.getvalue().to_pybytes())
