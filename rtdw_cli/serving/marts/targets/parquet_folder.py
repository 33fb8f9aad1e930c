"""A folder with a subfolder of Parquet files for each mart, which is swapped whole."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from rtdw_cli import durable
from rtdw_cli.errors import Failure
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.targets.target import Delivery, Mark, check_ours, check_outside, listed
from rtdw_cli.sql.output import for_parquet
from rtdw_cli.sql.quoting import identifier, literal, read_parquet
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse

_MARK = "_rtdw_mart.json"  # readers of Parquet pass over a name that begins with an underscore
_ONLY_FILE = "data.parquet"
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

    def deliver(self, delivery: Delivery) -> None:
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
                finished = [file.rename(file.with_suffix(".parquet")) for file in _files_in(draft)]
                names = sorted(str(file.relative_to(draft)) for file in finished)
                (draft / _MARK).write_text(json.dumps(delivery.mark._asdict() | {"files": names}) + "\n")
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
    if not partition:
        _copy(mart, mart.rows_in_order, draft / f"data.{_UNFINISHED}")
        return
    if since is None or partition & {name.lower() for name in mart.key} or folder / _ONLY_FILE in files:
        _copy_partitions(mart, mart.rows_in_order, draft)
    else:
        _update_partitions(draft, mart, folder, files, since)
    if not _files_in(draft):  # readers would still like the columns
        _copy(mart, mart.rows, draft / f"data.{_UNFINISHED}")


def _update_partitions(draft: Path, mart: Stored, folder: Path, files: list[Path], since: int) -> None:
    """Write the partitions that rows have left or entered, and link the files of the others."""
    key, partition = listed(mart.key), mart.definition.partition
    touched = f"(SELECT {_fields(mart, mart.key)} FROM {mart.touched_keys(since)})"
    keys = f"(SELECT {key}, file_index AS rtdw_file FROM {read_parquet(files)})"
    found = mart.connection.execute(
        f"SELECT DISTINCT rtdw_file FROM {keys} SEMI JOIN {touched} USING ({key})"
    )
    left = {files[index].parent for (index,) in found.fetchall()}
    changed = f"SELECT {listed(partition)} FROM {mart.upserts(since)}"
    if left:
        stayed = read_parquet(file for file in files if file.parent in left)
        present = f"(SELECT {_fields(mart, list(mart.columns))} FROM {mart.rows})"
        changed += f" UNION SELECT {listed(partition)} FROM {present} SEMI JOIN {stayed} USING ({key})"
    same = " AND ".join(
        f"mart.{name} IS NOT DISTINCT FROM changed.{name}" for name in map(identifier, partition)
    )
    rows = f"(FROM {mart.rows} AS mart SEMI JOIN ({changed}) AS changed ON {same})"
    _copy_partitions(mart, f"(FROM {rows} {mart.definition.order})" if mart.definition.sort else rows, draft)
    written = {folder / file.parent.relative_to(draft) for file in _files_in(draft)}
    for file in files:
        if file.parent not in left | written:
            link = draft / file.relative_to(folder).with_suffix(f".{_UNFINISHED}")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(file)


def _copy_partitions(mart: Stored, rows: str, draft: Path) -> None:
    # With new names, a reader that listed the files before the swap fails, and doesn't mix two versions.
    names = f"FILENAME_PATTERN 'data_{mart.table.last_seq}_{{i}}', FILE_EXTENSION '{_UNFINISHED}'"
    if mart.definition.sort:  # threads would each write their own share of a partition
        mart.connection.execute("SET threads = 1")
    _copy(mart, rows, draft, f", PARTITION_BY ({listed(mart.definition.partition)}), {names}")
    mart.connection.execute("RESET threads")


def _copy(mart: Stored, rows: str, path: Path, options: str = "") -> None:
    select = f"SELECT {_fields(mart, list(mart.columns))} FROM {rows}"
    mart.connection.execute(f"COPY ({select}) TO {literal(str(path))} (FORMAT parquet{options})").fetchall()


def _fields(mart: Stored, names: list[str]) -> str:
    return ", ".join(
        f"{for_parquet(identifier(name), mart.columns[name])} AS {identifier(name)}" for name in names
    )
