"""What `rtdw-mart list` shows."""

from typing import NamedTuple

from rtdw_cli.serving.marts.definition import OWNER, all_marts
from rtdw_cli.serving.marts.inputs import tables_read
from rtdw_cli.serving.marts.planning import in_order, marts_read
from rtdw_cli.serving.marts.recipes import recipe_of
from rtdw_cli.warehouse.folder import Warehouse


class Listed(NamedTuple):
    name: str
    table: str
    seq: int | None  # that it is exact at; None until it is built
    rows: int | None
    is_behind: bool  # what it reads has changed since, swept or not
    reads: list[str]
    to: tuple[str, ...]
    undelivered: list[str]  # the targets that lack its latest rows
    sort: tuple[str, ...]
    partition: tuple[str, ...]
    tz: str
    model: str | None
    options: dict[str, str]
    sql: str


def listing(warehouse: Warehouse) -> list[Listed]:
    """In the order of a run."""
    catalog, listed = warehouse.catalog, dict[str, Listed]()
    marts = all_marts(catalog)
    tables = {label.lower(): catalog.table(name) for name, label in catalog.labels().items()}
    for mart in in_order(marts, marts):
        defined, built, reads = mart.definition, mart.built, recipe_of(mart).reads
        inputs = (
            tables.get(label) for label in tables_read(warehouse, reads) if not label.startswith("agg.")
        )
        is_behind = (
            built is None
            or built.definition != defined
            or any(listed[name].is_behind for name in marts_read(mart, marts))
            or any(
                table.changes != built.marts.get(table.name)
                if table.owner == OWNER
                else table.last_seq > built.seq
                for table in filter(None, inputs)
            )
        )
        listed[mart.name.lower()] = Listed(
            mart.name,
            defined.table,
            built.seq if built else None,
            built.rows if built else None,
            is_behind,
            list(reads),
            mart.targets,
            [each for each in mart.targets if not built or mart.delivered.get(each) != built.version],
            defined.sort,
            defined.partition,
            defined.tz,
            defined.model,
            defined.options,
            defined.sql,
        )
    return list(listed.values())
