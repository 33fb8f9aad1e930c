"""Keeping a model's rows where a rebuild would lose those whose history has expired."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rtdw_cli.serving.marts.models.model import Model, select
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier


@dataclass(frozen=True)
class Remembering:
    """A model that goes on from its own rows once history is trimmed, even if the columns change."""

    model: Model

    @property
    def reads(self) -> Sequence[str]:
        return self.model.reads

    @property
    def is_volatile(self) -> bool:
        return self.model.is_volatile

    def compute(self, inputs: Inputs) -> Whole | Changes:
        has_expired = any(inputs.table(label).horizon for label in self.reads)
        if inputs.since is not None or inputs.unbroken_since is None or not has_expired:
            return self.model.compute(inputs)
        whole = self.model.compute(replace(inputs, previous=None))
        assert isinstance(whole, Whole)
        wanted, held = (_types(inputs, sql) for sql in (whole.sql, f"FROM {inputs.previous}"))
        if wanted == held:
            return self.model.compute(replace(inputs, since=inputs.unbroken_since))

        fields = select(
            f"CAST({identifier(name) if name in held else 'NULL'} AS {type_}) AS {identifier(name)}"
            for name, type_ in wanted.items()
        )
        reshaped = f"({fields} FROM {inputs.previous})"
        changes = self.model.compute(replace(inputs, since=inputs.unbroken_since, previous=reshaped))
        assert isinstance(changes, Changes)
        key = ", ".join(map(identifier, whole.key))
        kept = f"FROM {reshaped}" + "".join(
            f" ANTI JOIN ({rows}) USING ({key})" for rows in (changes.upserts, changes.deletes) if rows
        )
        return Whole(f"({kept}) UNION ALL BY NAME ({changes.upserts})", whole.key)


def _types(inputs: Inputs, sql: str) -> dict[str, str]:
    rows = inputs.connection.sql(sql)
    return dict(zip(rows.columns, map(str, rows.types), strict=True))
