"""A real server's pgoutput, damaged: the rows that the protocol's manual gives, or a clear error."""

import io
import struct
from types import SimpleNamespace

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.sources.postgres.pgoutput import Messages
from rtdw_cli.sources.postgres.position import State
from rtdw_cli.sources.postgres.relay import Relay
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.writer import render
from tests.fuzzing import damaged, rounds, showing

TABLES = """
    CREATE TABLE words (id text PRIMARY KEY, a text, b text);
    CREATE TABLE typed (id int PRIMARY KEY, n numeric, m money, f float8, yes bool, raw bytea, doc jsonb,
        at timestamptz, span interval, list int[], names text[]);
    ALTER TABLE typed REPLICA IDENTITY FULL
"""
CHANGES = """
    INSERT INTO words VALUES ('k', 'Åse', NULL), ('l', '', 'x'); UPDATE words SET id = 'm' WHERE id = 'k';
    DELETE FROM words WHERE id = 'l';
    INSERT INTO typed VALUES (1, 1.5, 2, 0.25, true, 'ab', '{"a": 1}', '2027-01-02', '1 day',
        '{1}', '{"a b"}');
    UPDATE typed SET n = 2; DELETE FROM typed; TRUNCATE typed
"""


def last_tuple(message):
    """By the manual, a byte at a time. It raises if the message is malformed."""
    rest = io.BytesIO(message[5:])
    while rest.read(1):
        values = []
        for _ in range(struct.unpack(">H", rest.read(2))[0]):
            kind = rest.read(1)
            assert kind in (b"n", b"u", b"t")
            size = struct.unpack(">I", rest.read(4))[0] if kind == b"t" else 0
            values.append(*struct.unpack(f"{size}s", rest.read(size)) if kind == b"t" else [None])
    return values


def decoded(state, messages):
    """Each change's row by its place among the messages, and the tables that must be copied again."""
    rows, muted = {}, set()

    def take(batch):
        render(batch)
        for each in batch.rows:
            if each.table == "words":
                columns = (column.cast("binary").to_pylist() for column in each.values.columns)
                rows.update(zip(each.lines.tolist(), map(list, zip(*columns, strict=True)), strict=True))

    tracker = SimpleNamespace(tables=dict(state.tables), muted=muted, mute=muted.add)
    writer = SimpleNamespace(batch=take, control=msgspec.json.encode)
    relay = Relay(tracker, None, writer, SimpleNamespace(decode=lambda emitted: Batch()))
    framed = [b"w" + bytes(24) + message for message in messages]
    take(relay.decode(Messages.from_replication(bytearray().join(framed), list(map(len, framed)))))
    return rows, muted


def test_damaged_messages_give_their_rows_or_a_clear_error(db, pipeline):
    db.execute(TABLES)
    state = State.decode([line["_state"] for line in pipeline.sync().lines if "_state" in line][-1])
    db.execute("SELECT pg_create_logical_replication_slot('sample', 'pgoutput', false)", CHANGES)
    options = f"'proto_version', '1', 'publication_names', '{state.publication}'"
    peek = f"SELECT data FROM pg_logical_slot_peek_binary_changes('sample', NULL, NULL, {options})"
    real = [data for (data,) in db.rows(peek)]
    assert len(decoded(state, real)[0]) == 4
    refused = 0
    for rng in rounds(500):
        messages, at = list(real), rng.randrange(len(real))
        messages[at] = damaged(rng, messages[at])
        with showing(messages[at]):
            try:
                rows, _ = decoded(state, messages)
            except Failure:
                refused += 1
                continue
            for place, row in rows.items():
                assert row == last_tuple(messages[place])[: len(row)]
    assert refused
