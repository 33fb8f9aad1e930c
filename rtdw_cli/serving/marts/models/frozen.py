"""Frozen snapshots side by side, such as a month's end as first reported and as finally closed."""

import re

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, select, unlisted
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.warehouse.records import Frozen, StoredColumn


class SideBySide(Model):
    required = ("snapshots",)
    optional = historical = ("columns",)

    def compute(self, inputs: Inputs) -> Whole | Changes:
        if inputs.since is not None:  # what is frozen never moves
            return Changes(f"FROM {inputs.previous} WHERE false")
        history = History(inputs, self.source)
        [columns] = self.choose(inputs, "columns", rest="columns")
        points = self._points(inputs)
        if lost := [name for name, point in points.items() if not history.table.reaches(point)]:
            raise Failure(f"--snapshots: the history of {self.source} no longer reaches back to {lost[0]}.")
        layout = Layout(["is_changed"], history.key)
        sides = {f"side{place}": re.sub(r"\W", "_", name) for place, name in enumerate(points)}
        first, *others = sides

        def field(value: str, name: str) -> str:
            return f"{value} AS {identifier(layout.claim(name))}"

        fields = [field(f"{side}._gone IS NOT NULL", f"in_{name}") for side, name in sides.items()]
        for column in columns:
            fields += [
                field(f"{side}.{column.alias}", f"{column.label}_{name}") for side, name in sides.items()
            ]
            if types.is_number(column.type):
                change = f"{_amount(others[-1], column)} - {_amount(first, column)}"
                fields.append(field(change, f"{column.label}_change"))
        differs = " OR ".join(
            f"{side}.{name} IS DISTINCT FROM {first}.{name}"
            for side in others
            for name in ("_gone", *(column.alias for column in columns))
        )
        events = history.events(columns, 0)
        rows = [
            f"{_at(history, events, point)} AS {side}"
            for side, point in zip(sides, points.values(), strict=True)
        ]
        joined = rows[0] + "".join(f" FULL JOIN {each} USING ({history.keys})" for each in rows[1:])
        return Whole(
            f"{select(layout.shown(history.key), f'{differs} AS is_changed', fields)} FROM {joined}",
            tuple(layout.names(history.key)),
        )

    def _points(self, inputs: Inputs) -> dict[str, Frozen]:
        names = unlisted(self.options["snapshots"])
        if len(set(names)) < max(2, len(names)):
            raise UsageError("--snapshots needs two or more different names, such as jan_first,jan_final.")
        if missing := [name for name in names if name not in inputs.frozen]:
            raise UsageError(
                f"--snapshots: nothing is frozen as {missing[0]}.",
                f"Those from rtdw-sweep --freeze: {', '.join(inputs.frozen) or 'none yet'}",
            )
        return {name: inputs.frozen[name] for name in names}


def _at(history: History, events: str, point: Frozen) -> str:
    in_time = "" if point.time is None else f" AND _ts <= make_timestamptz({point.time})"
    return f"""(
        FROM {events} WHERE _seq <= {point.seq}{in_time}
        QUALIFY lead(_ord) OVER {history.in_order} IS NULL AND NOT _gone
    )"""


def _amount(side: str, column: StoredColumn) -> str:
    """Zero where the row is absent, and in a type that has room for a difference."""
    size = (0, 0) if column.type in types.INTEGERS else types.decimal_size(column.type)
    wide = f"DECIMAL({types.MAX_DIGITS}, {size[1]})" if size else "DOUBLE"
    return f"coalesce(CAST({side}.{column.alias} AS {wide}), 0)"
