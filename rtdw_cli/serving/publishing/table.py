"""One Delta table of ours: its files, and the record of how far it has come, which commit together."""

import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from deltalake import CommitProperties, DeltaTable, Schema, TableFeatures, Transaction
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from rtdw_cli.faults import fault_point
from rtdw_cli.serving.publishing.columns import Field, schema_json
from rtdw_cli.serving.publishing.rows import Part
from rtdw_cli.serving.publishing.spans import Span
from rtdw_cli.serving.publishing.store import Store

LOG = "_delta_log"
_FILE = re.compile(r"rtdw-(\d+)-(\d+)-(\d+)-[0-9a-f]{16}\.parquet")  # its span, and a random mark
_ENTRY = re.compile(r"\d{20}\.json")
_POINTER = "_last_checkpoint"
_SETTINGS = {"delta.checkpointInterval": "10", "delta.logRetentionDuration": "interval 7 days"}
_COMMITS_SEARCHED = 100


class Record(NamedTuple):
    """What a version of the Delta table holds. It is under `rtdw` in that version's commitInfo."""

    seq: int
    stamp: str
    table_id: int = 0  # 0 once the table has been dropped
    next_ord: int = 0
    fields: Sequence[Field] = ()
    erasures: str = ""  # changes when rows are erased from the warehouse
    expiries: str = ""  # changes when old versions expire there
    floor: int = 0  # earlier versions of the Delta table have what was erased
    files: str = ""  # a digest of their names


class Published:
    """Its log is read only once something more than `state` is asked."""

    def __init__(self, store: Store, folder: str, warehouse_id: str) -> None:
        self.folder = folder
        self._store = store
        self._application = f"rtdw-{warehouse_id}"
        self._listed = store.names(folder)
        self._committed: int | None = None

    @property
    def is_ours(self) -> bool:
        return self._delta is not None and self._delta.transaction_version(self._application) is not None

    @property
    def is_free(self) -> bool:
        """Whether the folder has nothing but what a first run, killed, may have left."""
        return self._delta is None and self._has_only_our_names

    @cached_property
    def version(self) -> int:
        return self._delta.version() if self._delta else -1

    @cached_property
    def files(self) -> list[str]:
        return [uri.rpartition("/")[2] for uri in self._delta.file_uris()] if self._delta else []

    def state(self, source: str) -> str:
        """A digest of this version, and of what it was made from."""
        return digest([source, f"{self.version:020}", *self.files])

    def is_in_state(self, state: str, source: str) -> bool:
        """Whether that is still the latest version, and no other file of ours waits to be removed."""
        latest = _latest(self._store.names(f"{self.folder}/{LOG}"))
        return state == digest([source, latest, *filter(_FILE.fullmatch, self._listed)])

    def record(self) -> Record | None:
        """None if there is no table yet, or if another program has changed its rows since."""
        if self._delta is None:
            return None
        for limit in (1, _COMMITS_SEARCHED):
            for commit in self._delta.history(limit):
                if "rtdw" in commit:
                    record = Record(**commit["rtdw"])
                    record = record._replace(fields=[Field(*each) for each in record.fields])
                    return record if record.files == digest(self.files) else None
                if commit.get("operation") in ("DELETE", "UPDATE", "MERGE"):  # with deletion vectors, perhaps
                    return None
        return None

    def has_first(self, fields: Sequence[Field], among: Sequence[Field]) -> bool:
        """Whether the schema is the fields, and then perhaps more of `among`, as a killed run leaves it."""
        schema = self._schema()
        return len(schema) >= len(fields) and schema == _pairs(among)[: len(schema)]

    def spans(self) -> dict[Span, list[str]]:
        """In order, with their files."""
        found: dict[tuple[int, int], dict[str, int]] = {}
        for match in filter(None, map(_FILE.fullmatch, self.files)):
            found.setdefault((int(match[1]), int(match[2])), {})[match[0]] = int(match[3])
        return {Span(*ends, sum(files.values())): list(files) for ends, files in sorted(found.items())}

    def send(self, part: Part) -> AddAction:
        name = f"rtdw-{'-'.join(map(str, part.span))}-{os.urandom(8).hex()}.parquet"
        size = part.path.stat().st_size
        self._store.take(part.path, f"{self.folder}/{name}")
        return AddAction(name, size, {}, _milliseconds(), True, part.statistics)

    def commit(self, record: Record, added: list[AddAction], removed: Collection[str] | None) -> None:
        """With `removed` None, the new files and fields replace all. It fails if another came first.

        Sync the new files before, and `newest_of_log` after.
        """
        kept = [] if removed is None else set(self.files).difference(removed)
        files = [*kept, *(each.path for each in added)]
        record = record._replace(files=digest(files))
        properties = CommitProperties(
            {"rtdw": record._asdict()}, 0, [Transaction(self._application, record.seq)]
        )
        schema, uri = Schema.from_json(schema_json(record.fields)), self._store.uri(self.folder)
        fault_point("commit")
        if self._delta is None:
            create_table_with_add_actions(
                uri, schema, added, configuration=_SETTINGS, commit_properties=properties
            )
        else:
            self._prepare(self._delta, schema, adding=removed is not None)
            gone = [RemoveAction(name, True, _milliseconds()) for name in removed or ()]
            mode = "overwrite" if removed is None else "append"
            self._delta.create_write_transaction([*added, *gone], mode, schema, commit_properties=properties)
        self.version = self._committed = self._delta.version() + 1 if self._delta else 0
        self.files = files
        del self._delta  # it is read again only if need be

    def newest_of_log(self) -> list[str]:
        """The pointer to a checkpoint, then the latest version's checkpoint and entry, if they exist."""
        names = self._store.names(f"{self.folder}/{LOG}")
        latest = _latest(names)
        wanted = (_POINTER, f"{latest}.checkpoint.parquet", f"{latest}.json")
        return [f"{self.folder}/{LOG}/{name}" for name in wanted if name in names]

    def sync(self) -> None:
        self._store.sync(self.newest_of_log())

    def vacuum(self, hours: int) -> None:
        """Remove our files that no version of the last hours has, and those of runs that were killed."""
        live = set(self.files)
        dead = {name for name in self._listed if _FILE.fullmatch(name) and name not in live}
        if dead and hours and self._delta:
            dead &= set(self._delta.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True))
        for name in dead:
            self._store.remove(f"{self.folder}/{name}")

    def forget(self, floor: int) -> None:
        """If any version is below the floor, leave only the latest. The log too quotes values, as bounds."""
        log = sorted(name for name in self._store.names(f"{self.folder}/{LOG}") if name[0].isdigit())
        if not self._delta or log[0] >= f"{floor:020}":
            return
        self._delta.create_checkpoint()
        self.sync()
        self.vacuum(0)
        for name in reversed(log):
            if name < f"{self.version:020}":
                self._store.remove(f"{self.folder}/{LOG}/{name}")

    def remove_if_bare(self) -> None:
        """Remove the log of a dropped table, once its files have gone."""
        if self._store.names(self.folder) == [LOG]:
            # The newest first, so that what a kill leaves is still a table of ours.
            for name in sorted(self._store.names(f"{self.folder}/{LOG}"), reverse=True):
                self._store.remove(f"{self.folder}/{LOG}/{name}")
            self._store.remove(f"{self.folder}/{LOG}")
            self._store.remove(self.folder)

    @cached_property
    def _delta(self) -> DeltaTable | None:
        uri = self._store.uri(self.folder)
        if self._committed is not None:
            return DeltaTable(uri, version=self._committed)
        if LOG in self._listed and self._has_only_our_names:
            self._drop_torn_commit()
        return DeltaTable(uri) if LOG in self._listed and DeltaTable.is_deltatable(uri) else None

    @property
    def _has_only_our_names(self) -> bool:
        return all(name == LOG or _FILE.fullmatch(name) for name in self._listed)

    def _drop_torn_commit(self) -> None:
        """deltalake names its files before they are synced. No manifest lists a version until they are."""
        newest = self.newest_of_log()
        torn = [place for place, name in enumerate(newest) if self._store.is_torn(name)]
        for name in newest[: torn[-1] + 1] if torn else ():  # each rests on those after it
            self._store.remove(name)

    def _prepare(self, delta: DeltaTable, schema: Schema, adding: bool) -> None:
        """Make the changes that deltalake won't make in the same commit as the files."""
        once = CommitProperties(max_commit_retries=0)
        # Without the feature, it would commit a table that nothing can read.
        needs_feature = any(field.type.type == "timestamp_ntz" for field in schema.fields)
        if needs_feature and "timestampNtz" not in (delta.protocol().reader_features or ()):
            delta.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True, commit_properties=once)
            self.sync()
        if adding and (new := schema.fields[len(self._schema()) :]):
            delta.alter.add_columns(new, commit_properties=once)
            self.sync()

    def _schema(self) -> list[tuple[str, str]]:
        fields = json.loads(self._delta.schema().to_json())["fields"] if self._delta else []
        return [(field["name"], field["type"]) for field in fields]


def _latest(log: Iterable[str]) -> str:
    return max((name[:20] for name in log if _ENTRY.fullmatch(name)), default="")


def _pairs(fields: Iterable[Field]) -> list[tuple[str, str]]:
    return [(field.name, field.delta_type) for field in fields]


def digest(names: Iterable[str]) -> str:
    return hashlib.sha256("/".join(sorted(names)).encode()).hexdigest()[:16]


def _milliseconds() -> int:
    return time.time_ns() // 1_000_000
