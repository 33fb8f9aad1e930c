"""Verifying captured files.

The loader's `--key` and `--type` shape their rows, and only the warehouse knows those. So both sides are
clones of it: in one the files are read again from their starts, and in the other only what is new.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from rtdw_cli.errors import Failure
from rtdw_cli.sources.files import FileSource
from rtdw_cli.sources.verify.looking import Look, clone
from rtdw_cli.sources.verify.verifier import Verdict, Verifier
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import REJECTS


class FileVerifier(Verifier):
    def _round(self) -> tuple[Verdict, bool]:
        after = self._real.catalog.seq
        source = FileSource(self._address, replace(self._options, resync=()))
        if problems := source.check():
            raise Failure(*problems[0])
        gap, prefix = source.gap(), source.stored.prefix
        seen = self._look_in_clone(self._snapshot, prefix, resync=())
        self._look_in_clone(self._clone, prefix, resync=None)

        def has_changed(name: str) -> bool:
            table = scratch.catalog.table(name)
            return name != REJECTS and table is not None and table.last_seq > after

        with Warehouse(self._snapshot) as scratch:
            # The others are still as they were in the warehouse.
            changed = set(filter(has_changed, scratch.catalog.labels()))
            with scratch.snapshot(lambda name, label: name in changed) as reread:
                verdict, upto = self._compare(reread, after)
        verdict.tables = len(seen.replaced)
        if gap:
            self._db.execute("DELETE FROM found WHERE problem = 'extra'")
            verdict.keys = self._counted()
            verdict.note = f"{gap}, so rows that only the warehouse has were not compared."
        return verdict, upto > after

    def _look_in_clone(self, folder: Path, prefix: str, resync: tuple[()] | None) -> Look:
        shutil.rmtree(folder, ignore_errors=True)
        clone(self._real, folder)
        return self._look(replace(self._options, warehouse=folder, resync=resync), folder, prefix)
