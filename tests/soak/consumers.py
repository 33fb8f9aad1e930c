"""What the chain's consumers make of its output, worked out with no help from rtdw."""

import csv
import hashlib
import json
from collections import Counter


class Replica:
    """Accounts and journal, built from changes that must each come exactly once."""

    def __init__(self):
        self.accounts, self.journal = {}, Counter()

    def apply(self, table, change):
        is_delete = change["_op"] == "delete"
        if table == "journal":
            self.journal[int(change["n"])] += -1 if is_delete else 1
            return
        id_ = int(change["id"])
        assert (id_ in self.accounts) == (change["_op"] != "insert"), f"out of order: {change}"
        self.accounts[id_] = (id_, int(change["branch"]), int(change["balance"]))
        if is_delete:
            del self.accounts[id_]

    def assert_whole(self):
        assert sum(balance for _, _, balance in self.accounts.values()) == 0, "a transaction is torn"
        assert +self.journal == Counter(range(1, self.journal.total() + 1)), "a row is lost or doubled"


class BatchSystem(Replica):
    """Takes each staged cycle away once its manifest is there."""

    def __init__(self, outbox):
        super().__init__()
        self._outbox, self.cycles, self._seq = outbox, 0, 0

    def take(self):
        while (path := self._outbox / f"manifest.{self.cycles + 1:06}.json").exists():
            manifest = json.loads(path.read_text())
            assert manifest["first_seq"] == self._seq + 1, manifest
            for file in manifest["files"]:
                data = (self._outbox / file["name"]).read_bytes()
                assert hashlib.sha256(data).hexdigest() == file["sha256"], file
                for change in csv.DictReader(data.decode().splitlines()):
                    self.apply(file["table"], change)
                (self._outbox / file["name"]).unlink()
            path.unlink()
            self.cycles, self._seq = self.cycles + 1, manifest["last_seq"]
            self.assert_whole()


def subscriber(path):
    """What a receiver that remembers idempotency keys makes of a dispatched file."""
    replica, seen = Replica(), set()
    with path.open() as lines:
        for line in lines:
            try:
                change = json.loads(line)
            except ValueError:  # a killed run may leave half a line
                continue
            if change["_delivery"] not in seen:
                seen.add(change["_delivery"])
                replica.apply(change["_table"], change)
    return replica
