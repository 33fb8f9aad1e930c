"""Adding, running and dropping marts. One process does so at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.marts.batch import Batch
from rtdw_cli.serving.marts.building import Build, Outcome
from rtdw_cli.serving.marts.definition import KIND, Mart, all_marts, find
from rtdw_cli.serving.marts.definition_file import Request
from rtdw_cli.serving.marts.delivering import Courier
from rtdw_cli.serving.marts.inputs import NotSwept, swept_seq, tables_read
from rtdw_cli.serving.marts.memory import spare_memory
from rtdw_cli.serving.marts.planning import explained, in_order, marts_read, plan
from rtdw_cli.serving.marts.recipes import Engine, recipe_of
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.storing import Store, is_worth_merging
from rtdw_cli.serving.marts.targets import Target
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse

Report = Callable[[str, Outcome | Failure], None]


class Runner:
    def __init__(self, warehouse: Warehouse, engine: Engine | None = None, delivers: bool = True) -> None:
        self._engine = engine
        self._delivers = delivers
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._targets: dict[str, Target] = {}  # as `add` was given them, perhaps with passwords

    def add(self, requests: Sequence[Request], may_replace: bool, latest: bool, report: Report) -> None:
        """All are checked before any is built. One whose first build fails is not added."""
        with self._locked():
            planned = {mart.name.lower(): mart for mart in plan(self._warehouse, requests, may_replace)}
            self._targets = {target.address: target for each in requests for target in each.targets}
            for mart in planned.values():
                for address in self._targets.keys() & mart.targets:
                    with explained(self._warehouse, mart.name):
                        self._targets[address].check(mart.name, self._warehouse)

            def keep_if_waiting(name: str, outcome: Outcome | Failure) -> None:
                if isinstance(outcome, NotSwept) and name.lower() in planned:
                    with self._catalog.transaction():
                        planned[name.lower()].save(self._catalog)
                report(name, outcome)

            # Facts must not keep the keys of a dimension that is defined anew.
            redefined = [
                mart.definition.table
                for mart in planned.values()
                if mart.built and mart.built.definition != mart.definition
            ]
            readers = [mart.name.lower() for mart in self.reading(redefined) if mart.built]
            self._run(all_marts(self._catalog) | planned, [*planned, *readers], latest, (), keep_if_waiting)

    def run(self, names: Sequence[str], report: Report, latest: bool = False, rebuild: bool = False) -> None:
        """Run the named marts, or all, and those that they read. A failure holds up only what reads it."""
        with self._locked():
            marts = all_marts(self._catalog)
            chosen = [find(self._catalog, name).name.lower() for name in names] or list(marts)
            self._run(marts, chosen, latest, chosen if rebuild else (), report)

    def reading(self, labels: Collection[str]) -> list[Mart]:
        """The marts that read any of these tables, if only through aggregates or other marts."""
        marts, reached, found = all_marts(self._catalog), {label.lower() for label in labels}, []
        for mart in in_order(marts, marts):
            if reached & tables_read(self._warehouse, recipe_of(mart).reads):
                reached.add(mart.definition.table.lower())
                found.append(mart)
        return found

    def drop(self, names: Sequence[str]) -> list[Mart]:
        """Their copies in targets stay."""
        with self._locked():
            marts = all_marts(self._catalog)
            dropped = {mart.name.lower(): mart for mart in (find(self._catalog, name) for name in names)}
            for name, mart in marts.items():
                if name not in dropped and (read := dropped.keys() & marts_read(mart, marts)):
                    raise UsageError(
                        f"{mart.name} reads {marts[min(read)].name}, so that can't go.", "Drop them together."
                    )
            with self._catalog.transaction():
                for mart in dropped.values():
                    self._catalog.drop_entry(KIND, mart.name)
                    if mart.built:
                        self._catalog.drop_table(mart.definition.table)
        self._warehouse.collect_garbage()
        return list(dropped.values())

    def _run(
        self,
        marts: Mapping[str, Mart],
        chosen: Collection[str],
        latest: bool,
        rebuilt: Collection[str],
        report: Report,
    ) -> None:
        ordered = in_order(marts, chosen)
        reached = (mart.built.seq for mart in ordered if mart.built)  # no mart ever goes back in time
        seq = self._catalog.seq if latest else max([swept_seq(self._catalog), *reached])
        seq = self._engine.seq_for(seq) if self._engine else seq
        batch, outcomes, failures = Batch(self._warehouse, seq), list[Outcome](), dict[str, Failure]()
        for mart in ordered:
            name = mart.name.lower()
            try:
                with explained(self._warehouse, mart.name):
                    for read in filter(failures.__contains__, marts_read(mart, marts)):
                        if isinstance(failures[read], NotSwept):
                            raise NotSwept(f"what {marts[read].name} reads")
                        raise Failure(f"left as it was, because {marts[read].name} failed.")
                    outcomes.append(
                        Build(self._warehouse, batch, mart, seq, self._engine).run(name in rebuilt)
                    )
            except Failure as failure:
                failures[name] = failure
                report(mart.name, failure)
        batch.commit()
        for outcome in outcomes:
            report(outcome.name, outcome)
        self._finish(batch.committed, report)
        self._warehouse.collect_garbage()

    def _finish(self, marts: Sequence[Mart], report: Report) -> None:
        """Deliver, and only then merge the changes, which the targets may want on their own."""
        tables = {mart.definition.table for mart in marts}
        with (
            self._warehouse.snapshot(lambda name, _: name in tables) as snapshot,
            connect(self._warehouse.scratch / "spill") as connection,
        ):
            spare_memory(connection, snapshot)
            stored = {mart.name: Stored(connection, snapshot, mart.definition) for mart in marts}
            if self._delivers:
                Courier(self._warehouse, marts, stored, report).deliver(self._targets)
            for name, each in stored.items():
                if is_worth_merging(each.definition, snapshot.segments[each.table.name]):
                    with explained(self._warehouse, name):
                        Store(self._warehouse, connection).merge(each.definition, each.table, each.rows)

    def _locked(self) -> AbstractContextManager[None]:
        """An overlapping run waits here, and then finds little to do."""
        return locks.by_name(self._warehouse.folder / "marts.lock", [KIND])
