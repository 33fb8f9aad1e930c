"""A status for programs: NDJSON, and Prometheus's text format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from rtdw_cli.serving.status import Status

_HELP = {
    "status_timestamp_seconds": "When these figures were read.",
    "problems": "The lines that rtdw-status --check would print.",
    "commits_total": "The warehouse's _seq.",
    "disk_free_bytes": "Free space on the warehouse's disk.",
    "rejects": "Bad lines that are kept aside.",
    "last_sweep_timestamp_seconds": "When the last sweep ended.",
    "source_lag_seconds": "The age of the newest thing that is known of a source.",
    "source_heartbeat_timestamp_seconds": "When a source's last commit or heartbeat was stored.",
    "source_held_bytes": "Log that a source keeps for rtdw.",
    "source_held_rows": "Changes that a source keeps for rtdw.",
    "source_snapshot_rows": "Rows saved of a source's unfinished snapshot.",
    "table_changes_total": "Changes ever stored.",
    "table_rows": "Rows stored in a partition.",
    "table_bytes": "Bytes stored in a partition.",
    "cursor_behind_commits": "Commits that a cursor has yet to read.",
    "cursor_moved_timestamp_seconds": "When a cursor last moved.",
}
_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def as_ndjson(status: Status, problems: Sequence[str], rates: Mapping[str, float]) -> str:
    """One line for each thing, with its `kind`. `rates` are by table, where they are known."""
    records = [{"kind": "warehouse", "read_at": status.at, **status.warehouse._asdict()}]
    records += [{"kind": "source", **source._asdict()} for source in status.sources]
    for table in status.tables:
        rate = {"changes_per_second": round(rates[table.name], 1)} if table.name in rates else {}
        records.append({"kind": "table", **table._asdict(), **rate})
    records += [{"kind": "cursor", **cursor._asdict()} for cursor in status.cursors]
    records += [{"kind": "problem", "message": problem} for problem in problems]
    spelled = ({name: _spelled(name, value) for name, value in each.items()} for each in records)
    return "".join(json.dumps(each, separators=(",", ":"), ensure_ascii=False) + "\n" for each in spelled)


def as_prometheus(status: Status, problems: Sequence[str]) -> str:
    families: dict[str, list[str]] = {}
    for name, labels, value in _samples(status, len(problems)):
        if value is not None:
            # The collector refuses one series in two files, which two warehouses would otherwise give.
            pairs = {"warehouse": status.warehouse.folder, **labels}.items()
            listed = ",".join(f'{label}="{text.translate(_LABEL_ESCAPES)}"' for label, text in pairs)
            families.setdefault(name, []).append(f"rtdw_{name}{{{listed}}} {round(value, 3)}\n")
    return "".join(
        f"# HELP rtdw_{name} {_HELP[name]}\n"
        f"# TYPE rtdw_{name} {'counter' if name.endswith('_total') else 'gauge'}\n" + "".join(samples)
        for name, samples in families.items()
    )


def _samples(status: Status, problems: int) -> Iterator[tuple[str, dict[str, str], float | None]]:
    yield "status_timestamp_seconds", {}, status.at
    yield "problems", {}, problems
    yield "commits_total", {}, status.warehouse.seq
    yield "disk_free_bytes", {}, status.warehouse.free_bytes
    yield "rejects", {}, status.warehouse.rejects
    yield "last_sweep_timestamp_seconds", {}, status.warehouse.last_sweep_at
    for source in status.sources:
        labels = {"source": source.name}
        yield "source_lag_seconds", labels, source.lag_seconds
        yield "source_heartbeat_timestamp_seconds", labels, source.heartbeat_at
        yield "source_held_bytes", labels, source.held_bytes
        yield "source_held_rows", labels, source.held_rows
        yield "source_snapshot_rows", labels, source.snapshot_rows
    for table in status.tables:
        yield "table_changes_total", {"table": table.name}, table.changes
        for partition in ("realtime", "static", "history"):
            labels = {"table": table.name, "partition": partition}
            yield "table_rows", labels, getattr(table, f"{partition}_rows")
            yield "table_bytes", labels, getattr(table, f"{partition}_bytes")
    for cursor in status.cursors:
        labels = {"command": cursor.command, "cursor": cursor.name}
        yield "cursor_behind_commits", labels, cursor.behind
        yield "cursor_moved_timestamp_seconds", labels, cursor.moved_at


def _spelled(name: str, value: object) -> object:
    if name.endswith("_at") and isinstance(value, int | float):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return value
