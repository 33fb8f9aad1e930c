"""Slowly changing dimensions. A column is of type 1 (overwritten), 2 (a new row) or 3 (the value before)."""

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, aliases, select, unlisted
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.records import Table

_SPAN = ("valid_from", "valid_to")
_MARKS = (*_SPAN, "is_current", "is_deleted")


def surrogate_of(name: str) -> str:
    """The column's name. Its value is the `_ord` of the change that began the row, the same in any build."""
    return f"{name}_key"


def read_dimension(table: Table, name: str) -> tuple[list[str], bool]:
    """A dimension's natural key, which lies between its surrogate key and marks; and whether it has spans."""
    labels = [column.label for column in table.live_columns]
    marks = [place for place, label in enumerate(labels) if label in _MARKS]
    if not marks or labels[0].lower() != surrogate_of(name).lower() or "entered_at" in labels[: marks[0]]:
        raise UsageError(f"--dimension: {name} is not a dimension.", "Make one with rtdw-mart dimension.")
    return labels[1 : marks[0]], labels[marks[0]] == "valid_from"


class Dimension(Model):
    optional = ("type1", "type2", "type3")
    historical = ("type2",)

    def compute(self, inputs: Inputs) -> Whole | Changes:
        return _Build(self, inputs).result()


class _Build:
    def __init__(self, model: Dimension, inputs: Inputs) -> None:
        self.inputs = inputs
        self.history = history = History(inputs, model.source)
        self.type1, self.type2, self.type3 = model.choose(inputs, *model.optional, rest="type1")
        chosen = (*self.type1, *self.type2, *self.type3)
        self.columns = sorted(
            chosen, key=lambda column: (bool(column.dropped), history.table.columns.index(column))
        )
        self.has_spans = bool(unlisted(model.options.get("type2", "")))
        self.surrogate = surrogate_of(model.definition.name)
        self.layout = Layout([self.surrogate, *_MARKS], [*history.key, *self.columns])
        self.befores = {
            column.alias: identifier(self.layout.claim(f"previous_{column.label}")) for column in self.type3
        }

    def result(self) -> Whole | Changes:
        history, since = self.history, self.inputs.since
        events = history.lasting(history.events(self.columns, since or 0))
        befores = [f"if(false, {name}, NULL) AS {name}_before" for name in self.befores]
        if since is None:
            return Whole(self._rows(f"({select('*', befores)} FROM {events})"), (self.surrogate,))
        new, old = history.touched(events, self.layout)
        both = f"({self._as_events(old)} UNION ALL BY NAME FROM {new})"
        return Changes(f"({self._rows(both)}) EXCEPT FROM {old}")

    def _as_events(self, rows: str) -> str:
        key = [*self.layout.aliased(self.history.key), f"{identifier(self.surrogate)} AS _ord"]
        befores = [f"{label} AS {name}_before" for name, label in self.befores.items()]
        start, end, has_ended = (
            (*_SPAN, "NOT is_current") if self.has_spans else ("NULL", "NULL", "is_deleted")
        )
        return f"""
            {select(key, self.layout.aliased(self.columns), befores, f"{start} AS _ts, false AS _gone")}
            FROM {rows}
            UNION ALL BY NAME {select(key, f"{end} AS _ts, true AS _gone")} FROM {rows} WHERE {has_ended}
        """

    def _rows(self, events: str) -> str:
        history, layout = self.history, self.layout
        attributes = []
        for column in self.columns:
            attributes += layout.shown([column], "spans." if column in self.type2 else "latest.")
            if column in self.type3:
                attributes.append(f"latest.{column.alias}_before AS {self.befores[column.alias]}")
        marks, rows = "_is_deleted AS is_deleted", f"{self._latest()} AS latest"
        if self.has_spans:
            marks = "_ts AS valid_from, _until AS valid_to, _until IS NULL AS is_current"
            turns = history.turns(
                f"({select(history.keys, aliases(self.type2), '_ord, _ts, _gone')} FROM events)", self.type2
            )
            spans = f"(SELECT *, lead(_ts) OVER {history.in_order} AS _until FROM {turns} QUALIFY NOT _gone)"
            rows = f"{spans} AS spans" + (
                f" JOIN {rows} USING ({history.keys})" if self.type1 or self.type3 else ""
            )
        surrogate = f"{'_ord' if self.has_spans else '_first'} AS {identifier(self.surrogate)}"
        fields = select(surrogate, layout.shown(history.key), marks, attributes)
        return f"WITH events AS MATERIALIZED (FROM {events}) {fields} FROM {rows}"

    def _latest(self) -> str:
        """For each key, what all its rows show: the last values, and for type 3 the last different ones."""
        history = self.history
        fields = [history.keys, "min(_ord) AS _first"]
        fields += [f"arg_max_null({name}, _ord) AS {name}" for name in aliases([*self.type1, *self.type3])]
        steps, is_first = [], "row_number() OVER next = 1"
        for name in self.befores:
            steps += [
                f"if({is_first}, {name}_before, lag({name}) OVER next) AS {name}_last",
                f"{is_first} OR {name} IS DISTINCT FROM lag({name}) OVER next AS {name}_moved",
            ]
            fields.append(f"arg_max_null({name}_last, _ord) FILTER ({name}_moved) AS {name}_before")
        there = f"({select('*', steps)} FROM events WHERE NOT _gone WINDOW next AS {history.in_order})"
        if self.has_spans:
            return f"({select(fields)} FROM {there} GROUP BY {history.keys})"
        deletes = f"(SELECT {history.keys}, max(_ord) AS _deleted_at FROM events WHERE _gone GROUP BY ALL)"
        return f"""(
            {select(fields, "(max(_deleted_at) >= max(_ord)) IS TRUE AS _is_deleted")}
            FROM {there} LEFT JOIN {deletes} USING ({history.keys}) GROUP BY {history.keys}
        )"""
