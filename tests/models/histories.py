"""Seeded random histories of a small bank."""

import random
from datetime import UTC, datetime, timedelta
from itertools import count

START = datetime(2024, 1, 30, 12, tzinfo=UTC)
KEYS = {"accounts": ("bank", "no"), "payments": ("id",)}
ODD = 'odd, "name"'
REFERENCE = {"columns": ["to_no", "to_bank"], "table": "accounts", "to": ["no", "bank"]}
# Instants at and beside month ends, in UTC and in Oslo, with a leap day and a change of the clock.
EDGES = [
    datetime.fromisoformat(f"2024-{text}+00:00") + timedelta(microseconds=shift)
    for text in ("01-31T23:00", "02-01T00:00", "02-29T23:00", "03-31T22:00", "04-01T00:00", "04-30T22:00")
    for shift in (-1, 0)
]


class Bank:
    """Each call of `trade` gives the lines of one load."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = START
        self.commits = 0
        self.columns = {
            "accounts": {
                "bank": "varchar",
                "no": "integer",
                "status": "varchar",
                "city": "varchar",
                ODD: "integer",
                "valid_from": "varchar",
                "balance": "bigint",
            },
            "payments": {
                "id": "bigint",
                "to_bank": "varchar",
                "to_no": "bigint",
                "at": "timestamptz",
                "tick": "bigint",
            },
        }
        self.rows = {table: {} for table in KEYS}
        self._times = []  # at which accounts have changed
        self._ticks = count()  # which tell the order of a payment's versions within one commit
        self._lines = []

    def trade(self, commits, resnapshot=False, truncate=False, added_column=None):
        self._lines = [
            {"_op": "open", "_source": "bank", "_after": str(self.commits) if self.commits else None}
        ]
        if added_column:
            self.columns["accounts"][added_column] = "varchar"
        for table, key in KEYS.items():
            references = [REFERENCE] if table == "payments" else []
            schema = {"key": key, "columns": dict(self.columns[table]), "references": references}
            self._lines.append({"_op": "schema", "_table": table, **schema})
        for number in range(commits):
            self.commits += 1
            self._pass_time()
            if number == commits // 2 and (resnapshot or truncate):
                self._snapshot(share=0.7 if resnapshot else 0)
            else:
                for _ in range(self.random.choice([1, 2, 6])):
                    self._change(self.random.choice(["accounts", "accounts", "payments"]))
            self._lines.append({"_op": "commit", "_source": "bank", "_pos": str(self.commits)})
        return self._lines

    def _pass_time(self):
        steps = [timedelta(0), timedelta(0), timedelta(seconds=2), timedelta(days=2, hours=5)]
        later = self.now + self.random.choice(steps)
        self.now = min([later, *(edge for edge in EDGES if edge > self.now)])

    def _new_key(self, table):
        if table == "payments":
            return (self.random.randrange(15),)
        return self.random.choice(["a", "a|", "é'\\"]), self.random.randrange(3)

    def _values(self, table):
        choice = self.random.choice
        if table == "payments":
            known = self.random.choices(self._times or [START], k=4)
            at = choice([self.now, START - timedelta(days=400), *known])
            at = choice([at, at, at - timedelta(microseconds=1), at + timedelta(hours=9), None])
            bank, no = self._new_key("accounts")
            return {
                "to_bank": choice([bank] * 8 + [None, "nowhere"]),
                "to_no": no,
                "at": at and at.isoformat(),
            }
        options = {"status": ["open", "hold", None], ODD: [1, 2, None], "balance": [None, *range(-3, 9)]}
        return {name: choice(options.get(name, ["x", "", None])) for name in list(self.columns[table])[2:]}

    def _change(self, table):
        key, fresh, luck = self._new_key(table), self._values(table), self.random.random()
        old = self.rows[table].get(key)
        if old and luck < 0.15:
            self._send(table, "delete", dict(zip(KEYS[table], key, strict=True)))
            self._note(table, key, None)
            if luck < 0.05:  # as REPLACE does
                self._put(table, key, old, "insert")
        elif old and luck < 0.25 and (other := self._new_key(table)) not in self.rows[table]:
            self._note(table, key, None)
            self._put(table, other, old, "update", _before=dict(zip(KEYS[table], key, strict=True)))
        elif old:
            name = self.random.choice(list(fresh))
            self._put(table, key, old | {name: fresh[name]}, "update")
        else:
            self._put(table, key, fresh, "insert")

    def _snapshot(self, share):
        """The warehouse keeps only the difference."""
        self._send("accounts", "truncate", {})
        for key, row in list(self.rows["accounts"].items()):
            if self.random.random() >= share:
                self._note("accounts", key, None)
            else:
                self._put(
                    "accounts", key, row | {"city": self.random.choice([row["city"], "moved"])}, "insert"
                )

    def _put(self, table, key, row, op, **more):
        row = row | dict(zip(KEYS[table], key, strict=True))
        row |= {"tick": next(self._ticks)} if table == "payments" else {}
        self._send(table, op, row | more)
        self._note(table, key, row)

    def _send(self, table, op, fields):
        self._lines.append(
            {"_table": table, "_op": op, "_tx": self.commits, "_ts": self.now.isoformat(), **fields}
        )

    def _note(self, table, key, row):
        self._times += [self.now] * (table == "accounts")
        if row is None:
            del self.rows[table][key]
        else:
            self.rows[table][key] = row
