"""Periodic snapshots: each row as it stood at the end of every day, week, month, quarter or year."""

from datetime import date

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.grains import DAY, Grain
from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.serving.marts.models.history import History
from rtdw_cli.serving.marts.models.model import Layout, Model, select
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Whole
from rtdw_cli.sql.quoting import identifier, union

_MOST_PERIODS = 5_000


class Balances(Model):
    required = ("period",)
    optional = ("columns", "since", "until")
    historical = ("columns",)
    is_volatile = True  # a month ends, though nothing changes

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._period = _period(self.options["period"])
        self._since, self._until = self._day("since", date.min), self._day("until", date.max)
        if self._since > self._until:
            raise UsageError("--since is after --until.")

    def compute(self, inputs: Inputs) -> Whole | Changes:
        history = History(inputs, self.source)
        [columns] = self.choose(inputs, "columns", rest="columns")
        layout = Layout(["period_start", "period_end"], [*history.key, *columns])
        key = ("period_end", *layout.names(history.key))
        fields = select("period_start, period_end", layout.shown([*history.key, *columns]))

        def balances(events: str, periods: str) -> str:
            return f"""
                {fields} FROM (
                    SELECT *, coalesce(lead(_ts) OVER {history.in_order}, 'infinity') AS _until
                    FROM {events} QUALIFY NOT _gone
                ) JOIN (FROM periods WHERE {periods}) ON _ts < _cut AND _until >= _cut
            """

        self._list_periods(inputs, history)
        horizon = history.table.horizon_ts
        # Whether none of the versions at a period's end has expired.
        is_whole = "true" if horizon is None else f"_cut > make_timestamptz({horizon})"
        if inputs.since is None:
            return Whole(balances(history.events(columns, 0), is_whole), key)

        # Periods that the mart has are restated for late changes. Those that have ended since are added.
        known = f"period_end <= (SELECT coalesce(max(period_end), '-infinity') FROM {inputs.previous})"
        [(last_cut, added)] = inputs.connection.execute(
            f"SELECT epoch_us(max(_cut) FILTER ({known})), count(*) FILTER (NOT {known}) FROM periods"
        ).fetchall()
        is_late = "false" if last_cut is None else f"_ts < make_timestamptz({last_cut})"
        late, old = history.touched(f"(FROM {history.events(columns, inputs.since)} WHERE {is_late})", layout)
        restated = f"({balances(late, known)})"
        upserts = [f"(FROM {restated} EXCEPT FROM {old})"]
        if added:
            upserts.append(f"({balances(history.events(columns, 0), f'{is_whole} AND NOT {known}')})")
        listed = ", ".join(map(identifier, key))
        outdated = f"{select('period_end', layout.shown(history.key))} FROM {late} JOIN periods ON _ts < _cut"
        gone = f"({outdated}) INTERSECT SELECT {listed} FROM {old} EXCEPT SELECT {listed} FROM {restated}"
        return Changes(f"FROM {union(upserts)}", gone)

    def _list_periods(self, inputs: Inputs, history: History) -> None:
        """The table `periods`: those that have ended, each with `_cut`, the first instant after it."""
        starts = [f"SELECT CAST(min(_ts) AS DATE) AS day FROM {history.versions([], inputs.since or 0)}"]
        if inputs.since is not None:
            starts.append(f"SELECT min(period_start) FROM {inputs.previous}")
            if not inputs.connection.execute(f"FROM {inputs.previous} LIMIT 1").fetchall():
                starts.append(f"SELECT CAST(min(_ts) AS DATE) FROM {history.versions([], 0)}")
        step = self._period.interval
        [(count,)] = inputs.connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE periods AS
            SELECT CAST(start AS DATE) AS period_start, CAST(start + {step} AS DATE) - 1 AS period_end,
                CAST(start + {step} AS TIMESTAMPTZ) AS _cut
            FROM (
                SELECT unnest(generate_series(
                    time_bucket({step}, CAST(greatest(min(day), DATE '{self._since}') AS TIMESTAMP)),
                    CAST(current_date AS TIMESTAMP), {step}
                )) AS start
                FROM {union(starts)} HAVING min(day) IS NOT NULL
            ) WHERE _cut <= now() AND period_end <= DATE '{self._until}'
        """).fetchall()
        if count > _MOST_PERIODS:
            raise UsageError(
                f"--period {self._period.name} makes {count:,} periods, and the most is {_MOST_PERIODS:,}.",
                "Give a later --since, or a longer period.",
            )

    def _day(self, option: str, default: date) -> date:
        try:
            return date.fromisoformat(self.options[option]) if option in self.options else default
        except ValueError:
            raise UsageError(
                f"--{option} {self.options[option]!r} is not a date such as 2027-01-31."
            ) from None


def _period(text: str) -> Grain:
    refusal = UsageError(f"--period {text!r} is not a period.", "Give 1d, 1w, 1mo, 1q, 6mo or 1y.")
    try:
        grain = Grain.parse(text)
    except UsageError:
        raise refusal from None
    if grain.seconds < DAY:
        raise refusal
    return grain
