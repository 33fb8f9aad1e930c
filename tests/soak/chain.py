"""The whole toolkit on one PostgreSQL database, and what must be true of it."""

import sqlite3
from collections import Counter
from contextlib import closing

import duckdb

from tests.soak import shop
from tests.soak.consumers import BatchSystem, subscriber
from tests.soak.jobs import Job
from tests.toolkit import parse

BY_BRANCH = """select branch, count(*) as n, sum(balance) as total, min(balance) as low
    from accounts group by branch"""
PAID = """select branch, count(*) as n, sum(amount) as total
    from transfers join accounts on payer = accounts.id group by branch"""
BALANCES = "select id, branch, balance from accounts"

_FILES = {
    "transfer.sql": shop.TRANSFER,
    "refund.sql": shop.REFUND,
    "rules.sql": "select *, amount * 100 as cents from transfers; select * exclude (owner) from accounts;",
    "standing.sql": f"-- name: watched_branches\n{BY_BRANCH};\n-- name: watched_paid\n{PAID};",
    "aggregates.sql": f"-- name: branches\n{BY_BRANCH};\n-- name: paid\n{PAID};",
    "subscriptions.toml": '[all]\ntables = ["accounts", "journal"]\nfrom = "start"\nfile = "sent.ndjson"\n',
}


def _difference(one, other):
    return f"(select count(*) from ((({one}) except all ({other})) union all (({other}) except all ({one}))))"


_NETS = """select id, sum(amount) from (select payee as id, amount from transfers
    union all select payer, -amount from transfers) group by id having sum(amount) != 0"""
# Each is 0 at every commit.
_INVARIANTS = {
    "balances": _difference("select id, balance from accounts where balance != 0", _NETS),
    "accounts": f"(select count(*) - {shop.ACCOUNTS} from accounts)",
    "journal": _difference("select n from journal", "select unnest(range(1, n + 1)) from tally"),
    "branches": _difference("from agg.branches", BY_BRANCH),
    "paid": _difference("from agg.paid", PAID),
    "watched": f"(select abs(sum(total)) + abs(sum(n) - {shop.ACCOUNTS}) from watched_branches)",
    "mart": f"(select abs(sum(balance)) + abs(count(*) - {shop.ACCOUNTS}) from mart.balances)",
}


class Chain:
    def __init__(self, rtdw, server, seed, rate):
        self.rtdw, self.source, self.reports = rtdw, server.database(), server.database()
        self.batch_system = BatchSystem(rtdw.folder / "outbox")
        self.done = Counter(readings=0, sweeps=0, marts=0, cycles=0)
        self.temporary = rtdw.folder / "tmp"
        rtdw.env["TMPDIR"] = str(self.temporary)
        checks = ", ".join(f"{sql} as {name}" for name, sql in _INVARIANTS.items())
        self._reader = f"rtdw-query 'select {checks}'"
        self._followers = {
            "load": f"rtdw-capture {self.source.url} -f | rtdw-transform -q rules.sql | rtdw-load",
            "agg": "rtdw-agg run -f",
            "watch": "rtdw-watch -f -q standing.sql --cursor board | rtdw-load",
            "stage": "rtdw-stage outbox accounts journal -f",
            "dispatch": "rtdw-dispatch subscriptions.toml -f",
        }
        self._copier = "rtdw-tail accounts transfers journal -f --from start | rtdw-load -w copy"
        scripts = ("-f", "transfer.sql@4", "-f", "refund.sql@1")
        self.traffic = Job(
            rtdw,
            "pgbench",
            self.source.line(
                "pgbench", "-n", "-c2", f"-R{rate}", "-T86400", f"--random-seed={seed}", *scripts
            ),
            pause=0.5,
        )
        self.victims = [
            *(Job(rtdw, name, line) for name, line in self._followers.items()),
            Job(rtdw, "sweep", "rtdw-sweep", pause=3, on_output=lambda _: self.done.update(["sweeps"])),
            Job(
                rtdw,
                "mart",
                "rtdw-mart run --latest",
                pause=3,
                on_output=lambda _: self.done.update(["marts"]),
            ),
            Job(rtdw, "reader", self._reader, pause=2, on_output=self._check_reading),
        ]
        self.spared = Job(rtdw, "copy", self._copier)  # never killed, so that a leak has time to show

    def set_up(self):
        for folder in (self.temporary, self.rtdw.folder / "logs"):
            folder.mkdir()
        for name, text in _FILES.items():
            (self.rtdw.folder / name).write_text(text)
        self.source.execute(shop.SCHEMA)
        self._catch_up("load", "watch")
        self.rtdw.run("agg", "add", "-q", "aggregates.sql")
        targets = ("lake", "reports.sqlite", "reports.duckdb", self.reports.url)
        options = ["--latest", "--partition=branch", *(f"--to={target}" for target in targets)]
        self.rtdw.run("mart", "add", "balances", BALANCES, *options)

    def check_consumers(self):
        self.batch_system.take()
        self.done["cycles"] = self.batch_system.cycles
        assert self._from_sqlite("select count(*), sum(balance) from balances") == [(shop.ACCOUNTS, 0)]

    def check_at_rest(self):
        """With the traffic stopped, each command runs once more, and every result is PostgreSQL's own."""
        rtdw, source = self.rtdw, self.source
        self._catch_up(*self._followers)
        rtdw.shell("rtdw-mart run --latest && rtdw-sweep && rtdw-admin check")
        self._check_reading(rtdw.shell(self._reader).stdout)
        transfers = "select id, payer, payee, amount, {} from transfers"
        expected = {
            BALANCES: BALANCES,
            transfers.format("cents"): transfers.format("amount * 100"),
            "from journal": "select * from journal",
            "from agg.branches": BY_BRANCH,
            "from agg.paid": PAID,
            "from watched_branches": BY_BRANCH,
            "from watched_paid": PAID,
            "from mart.balances": BALANCES,
        }
        for ours, theirs in expected.items():
            assert sorted(rtdw.rows(ours)) == sorted(source.rows(theirs)), ours
        balances, last = sorted(source.rows(BALANCES)), source.value("select n from tally")
        self.batch_system.take()
        for replica in (self.batch_system, subscriber(rtdw.folder / "sent.ndjson")):
            replica.assert_whole()
            assert (sorted(replica.accounts.values()), replica.journal.total()) == (balances, last)
        for target, rows in self._mart_copies().items():
            assert sorted(rows) == balances, target
        assert len(source.slots()) == 1, source.slots()
        assert not [*(rtdw.folder / "outbox").iterdir()], "a file was staged twice, or a draft is left"

    def has_copied_all(self):
        last = self.source.value("select n from tally")
        return self.rtdw.rows("select count(*), max(n) from journal", "-w", "copy") == [(last, last)]

    def _catch_up(self, *names):
        for name in names:
            self.rtdw.shell(self._followers[name].replace(" -f", ""))

    def _check_reading(self, output):
        assert parse(output) == [dict.fromkeys(_INVARIANTS, 0)], output
        self.done["readings"] += 1

    def _from_sqlite(self, sql):
        with closing(sqlite3.connect(self.rtdw.folder / "reports.sqlite", timeout=60)) as db:
            return db.execute(sql).fetchall()

    def _mart_copies(self):
        select, folder = "select id, branch, balance from", self.rtdw.folder
        with duckdb.connect(str(folder / "reports.duckdb"), read_only=True) as db:
            return {
                "duckdb": db.execute(f"{select} balances").fetchall(),
                "parquet": db.execute(f"{select} '{folder}/lake/balances/*/*.parquet'").fetchall(),
                "sqlite": self._from_sqlite(f"{select} balances"),
                "postgres": self.reports.rows(f"{select} mart.balances"),
            }
