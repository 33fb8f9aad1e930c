"""Sending a run's marts to their targets. Each target takes all of its marts at once."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.serving.marts.definition import COPY, Copy, Mart
from rtdw_cli.serving.marts.inputs import tables_read
from rtdw_cli.serving.marts.planning import explained, in_order, marts_read
from rtdw_cli.serving.marts.recipes import recipe_of
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.targets import Delivery, Target, parse_target
from rtdw_cli.warehouse.folder import Warehouse


class Courier:
    def __init__(
        self,
        warehouse: Warehouse,
        marts: Sequence[Mart],
        stored: Mapping[str, Stored],
        report: Callable[[str, Failure], None],
    ) -> None:
        """`marts` are in the order of the run, and `stored` is by their names."""
        self._warehouse = warehouse
        self._marts = {mart.name.lower(): mart for mart in marts}
        self._stored = stored
        self._report = report

    def deliver(self, given: Mapping[str, Target]) -> None:
        """`given` has the targets that were named to this command, perhaps with passwords."""
        for address in dict.fromkeys(each for mart in self._marts.values() for each in mart.targets):
            names = [name for name, mart in self._marts.items() if address in mart.targets]
            failure = self._try(address, given, names)
            if isinstance(failure, TryAgain) or (failure and len(names) == 1):
                self._report(self._marts[names[0]].name, failure)
            elif failure:
                self._one_by_one(address, given, names)

    def _one_by_one(self, address: str, given: Mapping[str, Target], names: Sequence[str]) -> None:
        """So that a mart which the target refuses holds up only those that read it."""
        failed: list[str] = []
        for name in names:
            mart = self._marts[name]
            if held := [each for each in marts_read(mart, self._marts) if each in failed]:
                cause = self._marts[held[0]].name
                failure: Failure | None = Failure(f"{mart.name}, to {address}: it waits for {cause}.")
            else:
                failure = self._try(address, given, [name])
            if failure:
                failed.append(name)
                self._report(mart.name, failure)

    def _try(self, address: str, given: Mapping[str, Target], names: Sequence[str]) -> Failure | None:
        marts = [self._marts[name] for name in names]
        deliveries = [
            Delivery(self._warehouse, self._stored[mart.name], mart.built.rebuilt if mart.built else 0)
            for mart in marts
        ]
        due = [mart for mart in marts if mart.built and mart.delivered.get(address) != mart.built.version]
        try:
            with explained(self._warehouse, f"{', '.join(mart.name for mart in due or marts)}, to {address}"):
                (given.get(address) or parse_target(address)).deliver(deliveries)
        except TryAgain as failure:
            return failure if due else None  # else it was only to be looked at
        except Failure as failure:
            return failure
        if due:
            with self._warehouse.catalog.transaction():
                for mart in due:
                    self._note(mart, address)
        return None

    def _note(self, mart: Mart, address: str) -> None:
        catalog, name = self._warehouse.catalog, mart.name.lower()
        version = self._stored[mart.name].table.last_seq
        self._marts[name] = replace(mart, delivered=mart.delivered | {address: version})
        self._marts[name].save(catalog)
        reads = [label for each in in_order(self._marts, [name]) for label in recipe_of(each).reads]
        labels = tables_read(self._warehouse, reads)
        tables = (catalog.table(each) for each, label in catalog.labels().items() if label.lower() in labels)
        copy = Copy(mart.name, address, [table.id for table in tables if table])
        catalog.put_entry(COPY, f"{name} {address}", copy._asdict())
