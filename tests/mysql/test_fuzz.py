"""A real server's binary log, damaged. With checksums that is always noticed; without, never a crash."""

import struct
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from rtdw_cli.errors import Failure
from rtdw_cli.sources.mysql import binlog, checksums
from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.position import State
from rtdw_cli.sources.mysql.relay import Relay
from rtdw_cli.stream.writer import render
from tests.fuzzing import damaged, rounds, showing

TABLE = """CREATE TABLE t (id int PRIMARY KEY, note varchar(300), code char(3), total decimal(12, 2),
    f double, day date, at datetime(3), stamp timestamp(6) NULL, clock time(2), flags bit(9),
    size enum('s', 'l'), tags set('a', 'b'), raw binary(4), photo blob, doc json)"""
CHANGES = """INSERT INTO t VALUES (1, 'first note', 'abc', -19.90, 0.25, '2027-01-02',
    '2027-01-02 09:00:00.5', '2027-01-02 09:00:00', '01:02:03', 5, 'l', 'a,b', 'ab', 'xyz',
    '{"a": [1, 2.5, "b", {"c": null}]}');
    INSERT INTO t (id) VALUES (2), (3); UPDATE t SET total = 1; DELETE FROM t"""


def log_end(db):
    is_old = db.server.is_mariadb or db.server.version < (8, 2)
    [(file, offset, *_)] = db.rows("SHOW MASTER STATUS" if is_old else "SHOW BINARY LOG STATUS")
    return db.server.data / file, offset


def as_sent(events):
    """In packets, each with its checksum."""
    data = bytearray().join(struct.pack("<IB", len(event) + 1, 0) + event for event in events)
    sizes = np.array(list(map(len, events)))
    ends = np.cumsum(sizes + 5)
    return binlog.Events(Block(data), ends - sizes, ends - checksums.CHECKSUM_BYTES, "log.000001")


def relayed(table, events):
    lines = []
    tracker = SimpleNamespace(
        named=lambda name: [table] * (name[1] == table.name),
        children=lambda name: [],
        notice=lambda name: None,
        same=lambda one, other: one == other,
        mute=list,
        tables={},
        database="",
        is_stale=False,
    )
    writer = SimpleNamespace(batch=lambda batch: lines.append(render(batch)), control=msgspec.json.encode)
    Relay(tracker, None, writer).relay(as_sent(events))
    return b"".join(lines)


def test_damaged_events_fail_their_checksum_and_never_crash_the_decoder(db, pipeline):
    db.execute(TABLE)
    state = [line["_state"] for line in pipeline.sync().lines if "_state" in line][-1]
    table = msgspec.convert(state, State).tables["t"]
    file, start = log_end(db)
    db.execute(CHANGES)
    log, real = file.read_bytes(), []
    while start < len(log):
        real.append(log[start : (start := start + struct.unpack_from("<I", log, start + 9)[0])])
    assert checksums._are_all_sound(as_sent(real)) and relayed(table, real).count(b"\n") == 9
    places = [place for place, event in enumerate(real) if event[4] in (binlog.TABLE_MAP, *binlog.OPS)]
    for rng in rounds(250):
        events, at = list(real), rng.choice(places)
        events[at] = real[at][: binlog.HEADER] + damaged(rng, real[at][binlog.HEADER : -4]) + real[at][-4:]
        with showing(events[at]):
            if events != real:
                with pytest.raises(checksums.Damaged):
                    checksums.verify(as_sent(events))
            try:
                assert len(relayed(table, events)) < 100 * len(log)
            except Failure as failure:
                assert "--resync" in failure.remedy


def test_a_byte_that_changes_on_the_servers_disk_stops_capture_until_a_resync(rtdw, db, pipeline):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, note text)")
    pipeline.sync()
    db.execute("INSERT INTO t VALUES (1, 'pay 100')")
    file, _ = log_end(db)
    db.execute("FLUSH BINARY LOGS")
    with file.open("r+b") as log:
        log.seek(log.read().rindex(b"pay 100"))
        log.write(b"pay 900")
    assert "fails its checksum" in pipeline.sync(status=1).stderr
    assert not rtdw.rows("from t")
    pipeline.sync("--resync")
    assert rtdw.rows("from t") == [(1, "pay 100")]
