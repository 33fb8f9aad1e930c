"""Runs a scene with no fault, to learn its fault points and its right result, and then with faults."""

import shlex
import shutil
from collections import Counter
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
        self.scene, self._saved, self._trace = scene, folder / "saved", folder / "trace"
        self.rtdw = Toolkit(folder / "work")
        self._temporary = self.rtdw.folder / "tmp"
        self._temporary.mkdir(parents=True)
        self.rtdw.env["TMPDIR"] = str(self._temporary)
        write_inputs(self.rtdw.folder)
        if scene.before:
            self.rtdw.shell(f"rtdw-load orders.ndjson --key id && {scene.before}")
        self.old = self._state()
        shutil.copytree(self.rtdw.folder, self._saved)
        self.rtdw.env["RTDW_FAULT_TRACE"] = str(self._trace)
        self.run(status=0)
        self.new, self._delivered = self._state(), scene.delivered(self.rtdw.folder)
        self.points = self.passages()

    def passages(self):
        """How often the last run passed each point."""
        return Counter(line.split()[1] for line in self._trace.read_text().splitlines())

    def run(self, prefix="", status=None, under=None):
        """From the scene's start, in the same folder, since feeds and targets are known by their paths."""
        self._trace.write_text("")
        shutil.rmtree(self.rtdw.folder)
        shutil.copytree(self._saved, self.rtdw.folder)
        line = f"{under} bash -o pipefail -c {shlex.quote(self.scene.line)}" if under else self.scene.line
        return self.rtdw.shell(f"{prefix} {line}", status=status)

    def assert_recovers(self, result):
        """Whatever happened in that run, nothing is half done, and the same line finishes the job."""
        if result.returncode:
            for name, found in self._state().items():
                assert found in (self.old.get(name), self.new.get(name)), f"{name} is neither old nor new"
            self.rtdw.shell(self.scene.line)
        assert self._state() == self.new
        assert self.scene.delivered(self.rtdw.folder) == self._delivered
        for folder in self._warehouses():
            with Warehouse.open(folder) as warehouse, patch("tempfile.tempdir", str(self._temporary)):
                assert not check_warehouse(warehouse).damage
                sweep_partition(warehouse)
            assert not strays.in_warehouse(folder)
        assert not [*strays.drafts(self.rtdw.folder), *self._temporary.iterdir()]

    def _warehouses(self):
        return [path.parent for path in self.rtdw.folder.glob("*/catalog.db")]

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
        return {label: connection.execute(f"from {label} order by all").fetchall() for label in labels}
