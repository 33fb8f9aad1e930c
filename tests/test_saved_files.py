"""Files as people save them, given to the commands that read only the stream."""

import gzip

import pytest

from rtdw_cli.errors import BadData
from rtdw_cli.stream.blocks import Input
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.reader import Reader, ReadOptions

LINES = '{"id":1,"name":"Åse"}\n{"id":2,"name":"Tom"}\n'
WINDOWS = LINES.replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig")
# Each command, and where it leaves the rows.
COMMANDS = {
    "transform": "rtdw-transform 'select id + 0 as id, name from stdin'",
    "watch": "rtdw-watch --stdin 'select id, name from t'",
    "stage": "rtdw-stage out - --table t && cat out/*.csv",
    "dispatch": "rtdw-dispatch s.toml --stdin && cat sent.ndjson",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_windows_file_is_read_and_utf16_is_named(rtdw, command):
    (rtdw.folder / "s.toml").write_text('[all]\nfrom = "start"\nfile = "sent.ndjson"\n')
    refused = rtdw.shell(COMMANDS[command], LINES.encode("utf-16"), status=65).stderr
    assert "not UTF-8" in refused and "--encoding utf-16" in refused
    output = rtdw.shell(COMMANDS[command], gzip.compress(WINDOWS)).stdout
    assert (output.count("Åse"), output.count("Tom")) == (1, 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"id;name\r\n1;Tom\r\n", "CSV"),
        (b'[\n  {\n    "id": 1\n  }\n]\n', "a JSON document"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_another_format_is_named(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    source = Input(str(tmp_path / "f"))
    with pytest.raises(BadData, match=cause):
        list(source.blocks())
    source.close()


@pytest.mark.parametrize(
    ("line", "cause"),
    [(b'{"a":1}\r{"a":2}\r', "CR alone"), (b'\xef\xbb\xbf{"a":1}', "byte-order mark"), (b'{"a":NaN}', "NaN")],
)
def test_a_bad_line_has_its_cause_named(line, cause):
    events = Reader(ReadOptions()).read([b'{"a":0}\n' + line], "f", "t")
    [reject] = [each for event in events if isinstance(event, Batch) for each in event.rejects.values()]
    assert cause in reject.reason


def test_capture_does_not_wait_in_silence_on_lines_that_end_with_cr(rtdw):
    (rtdw.folder / "t.ndjson").write_bytes(LINES.replace("\n", "\r").encode())
    assert "CR alone" in rtdw.shell("rtdw-capture t.ndjson | rtdw-load", status=65).stderr
