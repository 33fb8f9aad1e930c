"""Runs a scene with no fault, to learn its fault points and its right result, and then with faults."""

import shlex
import shutil
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

from rtdw_cli.serving.admin.checking import check_warehouse
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition
from rtdw_cli.warehouse.views import create_views
from tests import strays
from tests.fault_points.scenes import write_inputs
from tests.toolkit import Toolkit


class Trial:
    def __init__(self, folder, scene):
        self._folder, self._cleanup, self._server = folder, ExitStack(), None
        self.scene, self._saved, self._trace = scene, folder / "saved", folder / "trace"
        self.rtdw = Toolkit(folder / "work")
        self._temporary = self.rtdw.folder / "tmp"
        self._temporary.mkdir(parents=True)
        self.rtdw.env["TMPDIR"] = str(self._temporary)
        write_inputs(self.rtdw.folder)

    def __enter__(self):
        with ExitStack() as cleanup:
            if self.scene.server:
                self._server = cleanup.enter_context(self.scene.server(self.rtdw, self._folder))
            self._learn()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def _learn(self):
        self._upload()
        if self.scene.before:
            self._shell(f"rtdw-load orders.ndjson --key id && {self.scene.before}", 0)
        self.old = self._state()
        shutil.copytree(self.rtdw.folder, self._saved)
        self.rtdw.env["RTDW_FAULT_TRACE"] = str(self._trace)
        self.run(status=0)
        self.new, self._delivered = self._state(), self.scene.delivered(self.rtdw.folder)
        self.points = self.passages()

    def passages(self):
        """How often the last run passed each point, in the process that did so most."""
        counts = Counter(self._trace.read_text().splitlines())
        most = Counter()
        for line, count in counts.items():
            most |= Counter({line.split()[1]: count})
        return most

    def run(self, prefix="", status=None, under=None):
        """From the scene's start, in the same folder, since feeds and targets are known by their paths."""
        self._trace.write_text("")
        shutil.rmtree(self.rtdw.folder)
        shutil.copytree(self._saved, self.rtdw.folder)
        self._upload()
        line = f"{under} bash -o pipefail -c {shlex.quote(self.scene.line)}" if under else self.scene.line
        return self._shell(f"{prefix} {line}", status)

    def assert_recovers(self, result):
        """Whatever happened in that run, nothing is half done, and the same line finishes the job."""
        if result.returncode:
            for name, found in () if self.scene.is_gradual else self._state().items():
                assert found in (self.old.get(name), self.new.get(name)), f"{name} is neither old nor new"
            self._shell(self.scene.line, None if self.scene.is_one_off else 0)
        assert self._state() == self.new
        assert self.scene.delivered(self.rtdw.folder) == self._delivered
        for folder in self._warehouses():
            with Warehouse.open(folder) as warehouse, patch("tempfile.tempdir", str(self._temporary)):
                assert not check_warehouse(warehouse).damage
                sweep_partition(warehouse)
            assert not strays.in_warehouse(folder)
        assert not [*strays.drafts(self.rtdw.folder), *self._temporary.iterdir()]

    def _upload(self):
        if self._server:
            self._server.upload()

    def _shell(self, line, status):
        result = self.rtdw.shell(line, status=status)
        if self._server:
            self._server.download()
        return result

    def _warehouses(self):
        return [
            path.parent for path in self.rtdw.folder.glob("*/catalog.db") if path.parent.suffix != ".spool"
        ]

    def _state(self):
        state = self.scene.outside(self.rtdw.folder)
        for folder in self._warehouses():
            state |= {(folder.name, name): rows for name, rows in _tables(folder).items()}
        return state


def _tables(folder):
    with (
        Warehouse.open(folder) as warehouse,
        warehouse.snapshot() as snapshot,
        connect(warehouse.temporary) as connection,
    ):
        labels = [table.label for table in snapshot.tables.values() if not table.label.startswith("rtdw.")]
        create_views(connection, snapshot, " ".join(labels))
        timeless = "columns(lambda name: name <> 'failed_at')"
        return {
            label: connection.execute(f"select {timeless} from {label} order by all").fetchall()
            for label in labels
        }
