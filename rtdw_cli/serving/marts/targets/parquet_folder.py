"""A folder with a subfolder of Parquet files for each mart, which is swapped whole."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rtdw_cli import durable
from rtdw_cli.errors import Failure
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.marts.memory import ROW_GROUPS
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.targets.target import Delivery, Mark, check_ours, check_outside, listed
from rtdw_cli.sql.output import for_parquet
from rtdw_cli.sql.quoting import identifier, literal, read_parquet
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse

_MARK = "_rtdw_mart.json"  # readers of Parquet pass over a name that begins with an underscore
_ONLY_FILE = "data.parquet"
_FILE_ROW_GROUPS = 2  # of 122,880 rows, in each file of a keyed mart that has no order
_SMALL_BYTES = 256 << 10  # such a file is written again with any change, so that they don't pile up
_UNFINISHED = "draft"  # the suffix of files so far, lest a search of the whole target find a killed run's


@dataclass(frozen=True)
class ParquetFolder:
    path: Path

    @property
    def address(self) -> str:
        return f"parquet://{self.path}"

    def check(self, name: str, warehouse: Warehouse) -> None:
        check_outside(self.path / name, warehouse)
        if self.path.is_file():
            raise Failure(f"{self.path} is a file, not a folder.", "For a database, write sqlite:FILE.")
        self._held(name, warehouse)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._deliver(delivery)

    def _deliver(self, delivery: Delivery) -> None:
        folder, draft = self.path / delivery.name, self.path / f".{delivery.name}.rtdw-draft"
        self.path.mkdir(parents=True, exist_ok=True)
        with locks.exclusive(self.path):
            shutil.rmtree(draft, ignore_errors=True)  # a killed run's
            held, files = self._held(delivery.name, delivery.warehouse)
            is_whole = all(file.exists() for file in files)
            if held == delivery.mark and is_whole:
                return
            draft.mkdir()
            try:
                _fill(draft, delivery.mart, folder, files, delivery.since(held) if is_whole else None)
                for file in _files_in(draft):
                    durable.rename(file, file.with_suffix(".parquet"))
                names = sorted(str(file.relative_to(draft)) for file in _files_in(draft))
                mark = json.dumps(delivery.mark._asdict() | {"files": names})
                durable.write(draft / _MARK, f"{mark}\n".encode())
                for path in [*draft.rglob("*"), draft]:
                    durable.sync(path)
                if folder.exists():
                    shutil.copymode(folder, draft)
                    durable.exchange(draft, folder)
                else:
                    durable.move(draft, folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _held(self, name: str, warehouse: Warehouse) -> tuple[Mark | None, list[Path]]:
        """The copy's mark, and the files that it should have."""
        folder = self.path / name
        if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
            return None, []
        try:
            fields = json.loads((folder / _MARK).read_bytes())
            files, mark = [folder / each for each in fields.pop("files")], Mark(**fields)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            files, mark = [], None
        held = check_ours(str(folder), mark, warehouse)
        if strays := {*_files_in(folder)} - {*files, folder / _MARK}:
            raise Failure(
                f"rtdw-mart did not make {min(strays)}, and refreshing the folder would remove it.",
                "Move it out, and run this again.",
            )
        return held, files


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if not path.is_dir() and path.name != ".DS_Store"]


def _fill(draft: Path, mart: Stored, folder: Path, files: list[Path], since: int | None) -> None:
    partition = {name.lower() for name in mart.definition.partition}
    if partition:
        if since is None or partition & {name.lower() for name in mart.key} or folder / _ONLY_FILE in files:
            _copy_partitions(mart, mart.rows_in_order, draft)
        else:
            _update_partitions(draft, mart, folder, files, since)
    elif mart.key and not mart.definition.sort:
        _update_pieces(draft, mart, folder, files, since)
    if not _files_in(draft):  # even with no rows, readers would like the columns
        _copy(mart, _spelled(mart, mart.rows_in_order), draft / f"data.{_UNFINISHED}")


def _update_pieces(draft: Path, mart: Stored, folder: Path, files: list[Path], since: int | None) -> None:
    """Write again the files that have changed keys, and link the others."""
    rows, stale = _spelled(mart, mart.rows), set(files)
    if since is not None and len(files) > 1:
        stale = _touched(mart, files, since) | {file for file in files if file.stat().st_size < _SMALL_BYTES}
        rows = _spelled(mart, mart.upserts(since))
        if stale:
            touched = f"{_spelled(mart, mart.touched_keys(since), mart.key)} USING ({listed(mart.key)})"
            rows = f"(FROM {read_parquet(sorted(stale))} ANTI JOIN {touched} UNION ALL FROM {rows})"
    _copy(mart, rows, draft, f", ROW_GROUPS_PER_FILE {_FILE_ROW_GROUPS}, {_file_names(mart)}")
    _link([file for file in files if file not in stale], folder, draft)
    if len(written := _files_in(draft)) == 1:
        durable.rename(written[0], draft / f"data.{_UNFINISHED}")


def _touched(mart: Stored, files: list[Path], since: int) -> set[Path]:
    """The files with rows that have changed or gone."""
    key = listed(mart.key)
    touched = _spelled(mart, mart.touched_keys(since), mart.key)
    keys = f"(SELECT {key}, file_index AS rtdw_file FROM {read_parquet(files)})"
    query = f"SELECT DISTINCT rtdw_file FROM {keys} SEMI JOIN {touched} USING ({key})"
    return {files[index] for (index,) in mart.connection.execute(query).fetchall()}


def _link(files: Sequence[Path], folder: Path, draft: Path) -> None:
    for file in files:
        link = draft / file.relative_to(folder).with_suffix(f".{_UNFINISHED}")
        link.parent.mkdir(parents=True, exist_ok=True)
        durable.link(file, link)


def _update_partitions(draft: Path, mart: Stored, folder: Path, files: list[Path], since: int) -> None:
    """Write the partitions that rows have left or entered, and link the files of the others."""
    key, partition = listed(mart.key), mart.definition.partition
    left = {file.parent for file in _touched(mart, files, since)}
    changed = f"SELECT {listed(partition)} FROM {mart.upserts(since)}"
    if left:
        stayed = read_parquet(file for file in files if file.parent in left)
        present = _spelled(mart, mart.rows)
        changed += f" UNION SELECT {listed(partition)} FROM {present} SEMI JOIN {stayed} USING ({key})"
    same = " AND ".join(
        f"mart.{name} IS NOT DISTINCT FROM changed.{name}" for name in map(identifier, partition)
    )
    rows = f"(FROM {mart.rows} AS mart SEMI JOIN ({changed}) AS changed ON {same})"
    _copy_partitions(mart, f"(FROM {rows} {mart.definition.order})" if mart.definition.sort else rows, draft)
    written = {folder / file.parent.relative_to(draft) for file in _files_in(draft)}
    _link([file for file in files if file.parent not in left | written], folder, draft)


def _file_names(mart: Stored) -> str:
    """With new names, a reader that listed the files before the swap fails, and doesn't mix two versions."""
    return f"FILENAME_PATTERN 'data_{mart.table.last_seq}_{{i}}', FILE_EXTENSION '{_UNFINISHED}'"


def _copy_partitions(mart: Stored, rows: str, draft: Path) -> None:
    if mart.definition.sort:  # threads would each write their own share of a partition
        mart.connection.execute("SET threads = 1")
    options = f", PARTITION_BY ({listed(mart.definition.partition)}), {_file_names(mart)}"
    _copy(mart, _spelled(mart, rows), draft, options)
    mart.connection.execute("RESET threads")


def _copy(mart: Stored, rows: str, path: Path, options: str = "") -> None:
    fault_point("write", path)
    copy = f"COPY {rows} TO {literal(str(path))} (FORMAT parquet, {ROW_GROUPS}{options})"
    mart.connection.execute(copy).fetchall()


def _spelled(mart: Stored, rows: str, names: Sequence[str] = ()) -> str:
    """These columns, or all, as a file holds them."""
    fields = (
        f"{for_parquet(identifier(name), mart.columns[name])} AS {identifier(name)}"
        for name in names or mart.columns
    )
    return f"(SELECT {', '.join(fields)} FROM {rows})"
