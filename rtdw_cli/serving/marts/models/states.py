"""State tables: a row each time an entity enters a state, with what was known then and how long it stayed."""

from rtdw_cli.serving.marts.models.dimension import surrogate_of
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, select
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier

_MARKS = ("entered_at", "left_at", "seconds", "is_current", "is_deleted")


class States(Model):
    required = ("state",)
    optional = ("columns",)
    historical = ("state", "columns")

    def compute(self, inputs: Inputs) -> Whole | Changes:
        history = History(inputs, self.source)
        state, known = self.choose(inputs, "state", "columns", rest="columns")
        surrogate = surrogate_of(self.definition.name)
        layout = Layout([surrogate, *_MARKS], [*history.key, *state, *known])
        fields = select(
            f"_ord AS {identifier(surrogate)}",
            layout.shown([*history.key, *state]),
            "_ts AS entered_at, lead(_ts) OVER next AS left_at",
            "(epoch_us(lead(_ts) OVER next) - epoch_us(_ts)) / 1e6 AS seconds",
            "lead(_ts) OVER next IS NULL AS is_current, lead(_gone, 1, false) OVER next AS is_deleted",
            [
                f"{step}({column.alias}) OVER next AS {identifier(layout.claim(f'{word}_{column.label}'))}"
                for word, step in (("previous", "lag"), ("next", "lead"))
                for column in state
            ],
            layout.shown(known),
        )

        def stays(events: str) -> str:
            turns = history.turns(events, state)
            return f"{fields} FROM {turns} WINDOW next AS {history.in_order} QUALIFY NOT _gone"

        # Every state counts, however brief. But a delete and an insert at once are an update.
        events = history.lasting(history.events([*state, *known], inputs.since or 0), also="NOT _gone")
        if inputs.since is None:
            return Whole(stays(events), (surrogate,))
        new, old = history.touched(events, layout)
        key = [*layout.aliased(history.key), f"{identifier(surrogate)} AS _ord"]
        both = f"""(
            {select(key, layout.aliased([*state, *known]), "entered_at AS _ts, false AS _gone")} FROM {old}
            UNION ALL BY NAME {select(key, "left_at AS _ts, true AS _gone")} FROM {old} WHERE is_deleted
            UNION ALL BY NAME FROM {new}
        )"""
        return Changes(f"({stays(both)}) EXCEPT FROM {old}")
