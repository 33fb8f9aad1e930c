"""rtdw-dispatch on the warehouse's log: who gets what, and what failing targets do."""

import base64
import hashlib
import hmac
import json
import os
import random
import re
import signal
import subprocess
import time
from contextlib import closing
from email.utils import formatdate
from http import HTTPStatus

import pytest

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.dispatch import backlog, gathering, matching, routing, targets
from rtdw_cli.serving.dispatch.running import Request, run_dispatch
from rtdw_cli.serving.dispatch.subscriptions import read_subscriptions
from rtdw_cli.serving.dispatch.targets import route
from tests.dispatching import Receiver, received, subscribe
from tests.toolkit import eventually, parse

CITIES = ["Oslo", "Rome", "O'Fallon", None]


def load(rtdw, rows, table="orders"):
    rtdw.load(rows, "--table", table, "--key", "id")


def transactions(groups):
    lines = [{"_op": "open", "_source": "s", "_after": None}]
    for number, rows in enumerate(groups):
        lines += [*rows, {"_op": "commit", "_source": "s", "_pos": str(number)}]
    return lines


def run_here(rtdw, resync=False):
    """In this process, where limits can be lowered."""
    subscriptions = read_subscriptions(rtdw.folder / "subs.toml")
    return run_dispatch(rtdw.warehouse, Request(subscriptions, False, 5, "UTC", print, None, resync))


def test_each_subscription_gets_what_a_model_says(rtdw, monkeypatch):
    chance, rows, changes, groups = random.Random(6), {}, [], []
    for _ in range(40):
        groups.append([])
        for _ in range(chance.randrange(1, 12)):
            id_ = chance.randrange(15)
            old, new = rows.pop(id_, None), {"id": id_, "city": chance.choice(CITIES), "n": len(changes) % 97}
            if old and chance.random() < 0.2:
                new = None
            else:
                rows[id_] = new
            groups[-1].append(new or {"_op": "delete", "id": id_})
            changes.append((old, new))
    load(rtdw, transactions(groups))
    conditions = {f"n > {n}": lambda row, n=n: row["n"] > n for n in range(0, 100, 9)}
    for city in CITIES[:3]:
        quoted = "'" + city.replace("'", "''") + "'"
        conditions[f"orders.city = {quoted}"] = lambda row, city=city: row["city"] == city
        conditions[f"city in ({quoted}, 'Rome') -- both"] = lambda row, c=city: row["city"] in (c, "Rome")
    conditions["city is null or n < 9"] = lambda row: row["city"] is None or row["n"] < 9
    subscribe(
        rtdw,
        **{f"s{n}": {"start": True, "where": sql, "file": f"{n}.out"} for n, sql in enumerate(conditions)},
        entering={"start": True, "where": "n > 45", "on": "enter", "columns": ["n"], "file": "entering.out"},
    )
    # Every path that large input takes: halving, spilling, dropping out and reading again.
    monkeypatch.setattr(matching, "_MOST_HITS", 1500)
    monkeypatch.setattr(gathering, "_BYTES", 0)
    monkeypatch.setattr(routing, "_SORTED_BYTES", 0)
    monkeypatch.setattr(backlog, "_MOST_BYTES", 4000)
    monkeypatch.setattr("rtdw_cli.warehouse.following.lanes._LEAST_WIDTH", 30_000)
    monkeypatch.setattr("rtdw_cli.warehouse.following.traffic._FEW_LANES", 100)
    monkeypatch.setattr("rtdw_cli.serving.dispatch.running._MEMORY_BYTES", 40_000)
    assert run_here(rtdw).delivered > 1000
    assert run_here(rtdw).delivered == 0

    keys = []
    for number, meets in enumerate(conditions.values()):
        expected = []
        for old, new in changes:
            was, now = bool(old and meets(old)), bool(new and meets(new))
            if was or now:
                op = "update" if was and now else "insert" if now else "delete"
                expected.append((op, *(new if now else old).values(), old if was and now else None))
        assert received(rtdw, f"{number}.out", "_op", "id", "city", "n", "_before") == expected
        keys += received(rtdw, f"{number}.out", "_delivery")
    assert len(set(keys)) == len(keys)
    entered = [(None, n) for op, n in received(rtdw, "5.out", "_op", "n") if op == "insert"]
    assert received(rtdw, "entering.out", "id", "n") == entered


def test_a_command_gets_rows_on_stdin_and_the_cursor_moves_only_on_success(rtdw):
    load(rtdw, [{"id": 0, "note": "before the subscription"}])
    script = 'row=$(cat); echo "$RTDW_IDEMPOTENCY_KEY" >> keys; case $row in *boom*) test -e mended;; esac'
    subscribe(
        rtdw,
        act={"command": f'{script} && printf "%s\\n" "$row" >> act.out'},
        batches={"command": ["sh", "-c", "wc -l >> sizes"], "batch": 2},
        mistyped={"tables": ["orders"], "where": "nte = 'x'", "file": "none.out"},
        failing={"where": "note::int = 1", "file": "none.out"},
    )
    assert "nte" in rtdw.run("dispatch", "subs.toml", status=1).stderr
    notes = ["$(touch hit) `touch hit`", "boom\n'; touch hit #", "last"]
    load(rtdw, [{"id": id_, "note": note} for id_, note in enumerate(notes, 1)])
    errors = rtdw.run("dispatch", "subs.toml", "--patience", "0", status=1).stderr
    assert "act: command: exit status 1" in errors and "failing: where fails on a row" in errors
    assert received(rtdw, "act.out", "id") == [(1,)]
    assert (rtdw.folder / "sizes").read_text().split() == ["2", "1"]
    listed = {row["name"]: row for row in parse(rtdw.run("dispatch", "--list").stdout)}
    assert {name: (row["behind"], row["failures"]) for name, row in listed.items()} == {
        "act": (1, 1),
        "batches": (0, 0),
        "mistyped": (1, 0),
        "failing": (1, 0),
    }

    rtdw.run("sweep")
    (rtdw.folder / "mended").touch()
    assert rtdw.run("dispatch", "subs.toml", "--only", "act").stderr == ""
    assert received(rtdw, "act.out", "note") == [(note,) for note in notes]
    first, failed, again, last = (rtdw.folder / "keys").read_text().split()
    assert failed == again and len({first, failed, last}) == 3
    assert not (rtdw.folder / "hit").exists()

    subscribe(rtdw, "other.toml", act={"file": "other.out"})
    assert "is also in" in rtdw.run("dispatch", "other.toml", status=2).stderr
    rtdw.run("dispatch", "--drop-cursor", "act")
    assert '"name":"act"' not in rtdw.run("status").stdout


def test_webhooks_are_signed_retried_and_replayed_and_keep_their_secrets(rtdw):
    secret = b"0123456789abcdef01234567"
    rtdw.env |= {"HOOK_SECRET": "whsec_" + base64.b64encode(secret).decode()}
    (rtdw.folder / "token").write_text("Bearer hush1\n")
    load(rtdw, [{"id": 1, "note": "a\r\nX-Injected: 1"}, {"id": 2, "note": "é"}])
    with Receiver() as server:
        date = int(time.time()) + 3

        def answer(request):
            path = request.path.partition("?")[0]
            if path in ("/seconds", "/date") and len(server.at(path)) == 1:
                return 429, {"Retry-After": "1" if path == "/seconds" else formatdate(date, usegmt=True)}
            if path == "/picky" and b'"id":1' in request.body:
                return 422, {}
            return {"/moved": (307, {"Location": "/elsewhere"}), "/slow": (None, {})}.get(path, (204, {}))

        def hook(path, **settings):
            url = f"http://me:hush2@{server.address}{path}?token=hush3"
            return {"start": True, "webhook": url, "backoff": "1ms", **settings}

        server.answer = answer
        subscribe(
            rtdw,
            seconds=hook("/seconds", secret={"env": "HOOK_SECRET"}),
            date=hook("/date", batch=5, headers={"Authorization": {"file": "token"}}),
            picky=hook("/picky"),
            moved=hook("/moved", attempts=3),
            slow=hook("/slow", attempts=1, timeout="200ms"),
        )
        shown = rtdw.run("dispatch", "subs.toml", status=65).stderr

        refused, *taken = server.at("/seconds")
        assert [json.loads(request.body)["note"] for request in taken] == ["a\r\nX-Injected: 1", "é"]
        assert (
            taken[0].at >= refused.at + 1 and taken[0].headers["webhook-id"] == refused.headers["webhook-id"]
        )
        for _, headers, body, _ in taken:
            signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
            digest = base64.b64encode(hmac.new(secret, signed, hashlib.sha256).digest()).decode()
            assert headers["webhook-signature"] == f"v1,{digest}"
            assert headers["Idempotency-Key"] == headers["webhook-id"] and "X-Injected" not in headers
            assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:hush2").decode()
        _, batch = server.at("/date")
        assert batch.at >= date and batch.headers["Authorization"] == "Bearer hush1"
        assert [row["id"] for row in json.loads(batch.body)] == [1, 2]
        assert (len(server.at("/picky")), len(server.at("/moved")), server.at("/elsewhere")) == (2, 6, [])

        listing = rtdw.run("dispatch", "--dead-letters").stdout
        letters = [
            (row["subscription"], json.loads(row["line"])["id"], row["reason"]) for row in parse(listing)
        ]
        moved = "HTTP 307 Temporary Redirect, and redirects are not followed"
        assert letters == [
            *[("moved", id_, moved) for id_ in (1, 2)],
            ("picky", 1, f"HTTP 422 {HTTPStatus(422).phrase}"),
            *[("slow", id_, "no answer in 0.2 s") for id_ in (1, 2)],
        ]
        stored = b"".join(path.read_bytes() for path in rtdw.warehouse.rglob("*") if path.is_file())
        for text in ("hush", rtdw.env["HOOK_SECRET"][6:]):
            assert text not in shown + listing and text.encode() not in stored

        server.answer = lambda request: (500 if "slow" in request.path else 200, {})
        rtdw.run("dispatch", "subs.toml", "--replay", status=65)
        first, _, replayed = server.at("/picky")
        assert (replayed.body, replayed.headers["webhook-id"]) == (first.body, first.headers["webhook-id"])
    assert rtdw.rows("select subscription from dispatch.dead_letters") == [("slow",), ("slow",)]
    rtdw.run("dispatch", "--discard", "--only", "slow")
    assert rtdw.run("dispatch", "--dead-letters").stdout == ""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_stuck_targets_hold_up_no_other_and_a_kill_loses_nothing(rtdw):
    load(rtdw, [{"id": 0}])
    os.mkfifo(rtdw.folder / "fifo")
    hang = "test -e mended && exec cat >> hung.out; (trap '' TERM; sleep 100) & echo $! >> pids; wait"
    subscribe(
        rtdw,
        quick={"start": True, "file": "quick.out"},
        unread={"start": True, "file": "fifo", "backoff": "20ms", "max_backoff": "20ms"},
        hung={"start": True, "command": hang, "timeout": "300ms", "backoff": "1h", "batch": 5000},
    )
    follower = rtdw.start("exec rtdw-dispatch subs.toml -f 2> errors")
    eventually(
        lambda: (
            "hung: command: it was stopped" in (rtdw.folder / "errors").read_text()
            if (rtdw.folder / "pids").exists()
            else False
        )
    )
    eventually(lambda: not is_running((rtdw.folder / "pids").read_text().strip()))
    load(rtdw, [{"id": id_} for id_ in range(1, 3000)])
    everything = [(id_,) for id_ in range(3000)]
    eventually(lambda: received(rtdw, "quick.out", "id") == everything)
    assert rtdw.run("dispatch", "subs.toml").stderr == "", "an overlapping run is harmless"
    assert (rtdw.folder / "errors").read_text().count("nothing is reading it") == 1

    with (rtdw.folder / "fifo").open() as fifo:
        assert [(json.loads(fifo.readline())["id"],) for _ in everything] == everything
    rtdw.stop(follower, signal.SIGKILL)
    (rtdw.folder / "mended").touch()
    rtdw.run("dispatch", "subs.toml", "--only", "quick,hung")
    assert received(rtdw, "hung.out", "id") == received(rtdw, "quick.out", "id") == everything


def test_a_restored_warehouse_is_noticed_and_reuses_no_key(rtdw):
    load(rtdw, [{"id": 1}])
    subscribe(rtdw, all={"file": "all.out"})
    run_here(rtdw)
    rtdw.run("admin", "backup", "saved")
    load(rtdw, [{"id": 2}])
    run_here(rtdw)
    rtdw.shell("rm -r warehouse && mv saved warehouse")
    load(rtdw, [{"id": 3}])
    assert "--resync" in rtdw.run("dispatch", "subs.toml", status=1).stderr
    run_here(rtdw, resync=True)
    lost, later = received(rtdw, "all.out")
    assert (lost["_tx"], later["id"]) == (later["_tx"], 3) and lost["_delivery"] != later["_delivery"]


def test_an_erased_row_leaves_the_letters_and_is_never_escalated(rtdw):
    def subscriptions(after):
        late = {"start": True, "after": after, "columns": ["city"], "file": "late.out"}
        keyless = {"start": True, "columns": ["city"], "command": "cat >> tried; exit 65"}
        subscribe(rtdw, refusing={"start": True, "command": "exit 65"}, late=late, keyless=keyless)

    load(rtdw, [{"id": 1, "name": "forgotten", "city": "Oslo"}, {"id": 2, "name": "kept", "city": "Oslo"}])
    subscriptions("1h")
    assert run_here(rtdw).dead == 4
    rtdw.run("admin", "erase", "orders", "--where", "id = 1")
    assert not any(b"forgotten" in path.read_bytes() for path in rtdw.warehouse.rglob("*") if path.is_file())
    subscriptions("1ms")
    run_here(rtdw)
    assert received(rtdw, "late.out", "_op", "id", "city") == [("insert", None, "Oslo")]
    letters = "select line::json->>'id', line::json->>'name' from dispatch.dead_letters order by subscription"
    assert rtdw.rows(letters) == [("2", None), ("2", "kept")]
    rtdw.run("dispatch", "subs.toml", "--replay", "--only", "keyless", status=65)
    assert received(rtdw, "tried", "id", "city") == [(None, "Oslo")] * 3


def test_stdout_is_shared_with_the_shell_and_a_row_keeps_its_own_delivery(rtdw):
    load(rtdw, [{"id": 1, "_delivery": "earlier"}])
    subscribe(rtdw, out={"start": True, "file": "-"})
    rtdw.shell("""(echo '{"id": 0}'; rtdw-dispatch subs.toml; echo '{"id": 2}') > out""")
    assert received(rtdw, "out", "id", "_delivery_2") == [(0, None), (1, "earlier"), (2, None)]
    subscribe(rtdw, unread={"start": True, "file": "-"})
    assert rtdw.shell("rtdw-dispatch subs.toml -f | true").stderr == ""
    assert rtdw.shell("rtdw-dispatch subs.toml").stdout.count("earlier") == 1


def test_a_webhook_goes_through_the_usual_proxy_unless_it_is_local_or_exempt(rtdw, monkeypatch):
    def send(url):
        subscribe(rtdw, hook={"webhook": url})
        [subscription] = read_subscriptions(rtdw.folder / "subs.toml")
        with closing(subscription.target) as target:
            target.send(targets.Message("key", b"{}\n"))

    with Receiver() as proxy, Receiver() as server:
        for scheme in ("http", "https"):
            monkeypatch.setenv(f"{scheme}_proxy", f"http://me:p%40ss@{proxy.address}")
        monkeypatch.setenv("no_proxy", "")
        send(f"http://{server.address}/local")
        monkeypatch.setattr(route, "_THIS_MACHINE", re.compile("nothing"))
        send(f"http://{server.address}/far")
        with pytest.raises(targets.Undelivered, match=f"^HTTP 501 .*through the proxy {proxy.address}$"):
            send(f"https://{server.address}/far")  # this proxy makes no tunnels
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        send(f"http://{server.address}/exempt")
    assert [(each.path, each.headers["Proxy-Authorization"]) for each in proxy.requests] == [
        (f"http://{server.address}/far", "Basic bWU6cEBzcw==")
    ]
    assert [(each.path, each.headers["Proxy-Authorization"]) for each in server.requests] == [
        ("/local", None),
        ("/exempt", None),
    ]


class Recorder(targets.StreamTarget):
    """Fails once, and keeps only whole transactions, as a broker does."""

    shown = "recorder"
    kept, seq, has_failed = b"", 0, False

    def resume(self, catalog, source, after):
        self.unfinished = b""
        return Recorder.seq

    def send(self, lines, seq):
        self.unfinished += lines
        if seq is not None and not Recorder.has_failed:
            Recorder.has_failed = True
            raise targets.Undelivered("down")
        if seq is not None:
            Recorder.kept, Recorder.seq, self.unfinished = Recorder.kept + self.unfinished, seq, b""

    def close(self):
        pass


def test_a_whole_stream_loads_into_another_warehouse(rtdw, monkeypatch):
    monkeypatch.setitem(targets.KINDS, "recorder", f"{__name__}:Recorder")
    subscribe(rtdw, copy={"recorder": 1, "where": "n > 1", "columns": ["id", "n"], "backoff": "1ms"})
    load(rtdw, transactions([[{"id": id_, "n": id_, "private": "x"}] for id_ in range(4)]))
    run_here(rtdw)
    run_here(rtdw, resync=True)
    load(rtdw, [{"id": 3, "n": 0}, {"id": 0, "n": 9}])
    run_here(rtdw)
    rtdw.run("load", "-w", "copy", stdin=Recorder.kept)
    assert rtdw.query("from orders order by id", "-w", "copy") == [{"id": 0, "n": 9}, {"id": 2, "n": 2}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[a]\nfile = "x"\nwehre = "n > 1"', "Did you mean where"),
        ('[a]\nwebhok = "x"', "Did you mean webhook"),
        ('[a]\nfile = "x"\ncommand = "y"', "exactly one target"),
        ('[[a]]\nfile = "x"', "begins with a line"),
        ("[a]\nfile = x", "line 2"),
        ('[a]\nfile = "x"\nwhere = "n > 1) or (true"', "not one SQL condition"),
        ('[a]\nfile = "x"\nwhere = "at_ < now()"', "reads the clock"),
        ('[a]\nfile = "x"\nafter = 10', "not a duration"),
        ('[a]\nfile = "x"\non = "entry"', "not enter, update or leave"),
        ('[a]\ncommand = "x"\nbatch = 0', "1 or more"),
        ('[a]\nwebhook = "ftp://me:hush@127.0.0.1"', "expected a URL"),
        ('[a]\nwebhook = "http://127.0.0.1:hush"', "expected a URL"),
        ('[a]\nwebhook = "http://127.0.0.1"\nsecret = "hush"', "does not belong"),
        ('[a]\nwebhook = "http://127.0.0.1"\nsecret = { env = "hush" }', "is not set"),
        ('[a]\nwebhook = "http://127.0.0.1"\nheaders = { A = "hush\\nB: 1" }', "one line"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, said):
    (tmp_path / "subs.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with pytest.raises(UsageError) as raised:
        read_subscriptions(tmp_path / "subs.toml")
    message = f"{raised.value} {raised.value.remedy}"
    assert said in message and "subs.toml" in message and "hush" not in message
